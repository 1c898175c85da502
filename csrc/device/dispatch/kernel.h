// The one kernel that serves every lowered op, in each of its forms.
#pragma once

#include <memory>

#include "device/dispatch/output_rules.h"

namespace torch_tpu::device {

class Kernel final : public c10::OperatorKernel {
 public:
  enum class Form : uint8_t { Functional, InPlace, Out };

  /// `op` is the form's own overload; the binding's is the one that the lowering names.
  Kernel(std::shared_ptr<const Binding> binding, c10::OperatorHandle op, Form form);

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    run(*stack, 0);
  }

  /// Calls that have the same non-zero `shared` have the same first number.
  void run(torch::jit::Stack& stack, uint64_t shared) const;

  const c10::OperatorHandle& op() const { return op_; }
  Form form() const { return form_; }

 private:
  void record(torch::jit::Stack& stack, uint64_t shared) const;

  std::shared_ptr<const Binding> binding_;
  c10::OperatorHandle op_;
  Form form_;
  OutputRules outputs_;
};

/// For an op of (self, indices, ...): moves the indices to the device, and turns masks into
/// positions, which reads their counts. Returns true if it has served the call without that.
bool prepare_indices(const c10::OperatorHandle& op, torch::jit::Stack& stack);

/// For the arguments of `cat`: puts one tensor in the place of many chunks of another.
void join_chunks(std::span<c10::IValue> arguments);

/// Under the tracer it serves a call of `convolution` as `_convolution`, and returns true.
bool trace_convolution(torch::jit::Stack& stack);

}  // namespace torch_tpu::device
