// The executor that compiles and launches. In a rehearsal its compiler asks libtpu first.
#pragma once

#include "execution/executor.h"

namespace torch_tpu::execution {

const std::shared_ptr<Executor>& device_executor();

/// Drops the buckets, and all that is known of how sizes vary. It takes the global lock.
void forget_sizes();
/// The same, and every program that is loaded.
void forget_programs();

}  // namespace torch_tpu::execution
