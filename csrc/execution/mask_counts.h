// A mask often indexes several tensors, and their gradients. Its count is read only once.
#pragma once

#include <functional>

#include "trace/view.h"

namespace torch_tpu::execution {

/// How many elements of `mask` are not zero. `read` finds that out, without the global lock.
int64_t count_once(const trace::View& mask, const std::function<int64_t()>& read);

}  // namespace torch_tpu::execution
