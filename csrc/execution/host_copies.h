// Small arrays keep a copy on the host, so that several reads cost one wait. It needs the global
// lock.
#pragma once

#include <span>

#include "trace/node.h"

namespace torch_tpu::execution {

/// Whether a launch's output is likely to be read soon after another of them.
bool is_worth_fetching(const trace::Array& output);

/// Gives computed arrays their copies, with one wait, for which it gives the lock up. First it
/// throws the errors that earlier work has found.
void fetch(trace::Lock& lock, int device, std::span<const trace::ArrayRef> arrays);

}  // namespace torch_tpu::execution
