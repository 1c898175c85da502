// Runs an op on the CPU when it writes to memory that several of its arguments share. PyTorch's
// fallback copies each argument apart, which loses writes and hides overlaps.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace torch_tpu::device {

/// False, with nothing done, if no written storage is seen twice.
bool run_aliased_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace torch_tpu::device
