// What is worked out once for each kind of call: its results' layouts, and its operation.
#pragma once

#include <memory>
#include <vector>

#include "device/dispatch/call.h"

namespace torch_tpu::device {

struct Signature {
  /// Null if the lowering declines these arguments and the CPU accepts them.
  std::shared_ptr<const ops::Operation> operation;
  std::string refusal;          // then, why
  std::vector<Layout> results;  // of the returned tensors that are present
};

/// From this thread's memo, or else inferred. Raises PyTorch's error for bad arguments.
std::shared_ptr<const Signature> signature_of(const Binding& binding, const Call& call,
                                              Arguments arguments);

/// Whether a structured shape function is running, whose tensors only describe results.
bool is_inferring();

/// Whether `op` is the out= call that a structured shape function makes during inference. If so,
/// the stack is left as if it had run.
bool skip_while_inferring(const c10::OperatorHandle& op, torch::jit::Stack& stack);

c10::DimVector strides_for(ops::Strides rule, size_t result, c10::IntArrayRef sizes,
                           Arguments arguments);

}  // namespace torch_tpu::device
