// Brings the indices of advanced indexing into the form that the lowerings take.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace torch_tpu::device {

/// For an op of (self, indices, ...): moves the indices to the device, and turns masks into
/// positions, which reads their counts. Returns true if it has served the call without that.
bool prepare_indices(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace torch_tpu::device
