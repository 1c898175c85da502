// PyTorch takes its fused LSTM and GRU cells on this device, and has no forward-mode rule for them.
// Nor can it infer the GRU's sizes from symbolic ones. There they are composed of ordinary ops.
#include <torch/library.h>

#include <algorithm>
#include <span>

#include "device/kernels/recurrence.h"

namespace torch_tpu::device {
namespace {

bool needs_ordinary_ops(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return false;
  const at::Tensor& x = value.toTensor();
  return x._fw_grad(0).defined() || x.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

// The arguments are the gates from the input and from the hidden state, the state, and two biases.
void fused_cell(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  if (std::ranges::none_of(arguments, needs_ordinary_ops)) {
    op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
    return;
  }
  const auto gates = [&](size_t i) {
    const c10::IValue& bias = arguments[i + 3];
    const bool biased = bias.isTensor() && bias.toTensor().defined();
    return biased ? arguments[i].toTensor().add(bias.toTensor()) : arguments[i].toTensor();
  };
  const at::Tensor state = arguments[2].toTensor();
  const Tensors next = op.schema().name() == "aten::_thnn_fused_gru_cell"
                           ? Tensors{gru_cell(gates(0), gates(1), state)}
                           : lstm_cell(gates(0).add(gates(1)), state);
  stack->resize(stack->size() - arguments.size());
  stack->insert(stack->end(), next.begin(), next.end());
  stack->emplace_back(state.new_empty({0}));  // the workspace of the fused gradient
}

}  // namespace

at::Tensor gru_cell(const at::Tensor& from_input, const at::Tensor& from_hidden,
                    const at::Tensor& hidden) {
  const Tensors x = from_input.chunk(3, 1);
  const Tensors h = from_hidden.chunk(3, 1);
  const at::Tensor candidate = x[2].add(x[0].add(h[0]).sigmoid().mul(h[2])).tanh();
  return candidate.lerp(hidden, x[1].add(h[1]).sigmoid());
}

Tensors lstm_cell(const at::Tensor& inputs, const at::Tensor& memory) {
  const Tensors gates = inputs.chunk(4, 1);
  const at::Tensor next =
      gates[1].sigmoid().mul(memory).add(gates[0].sigmoid().mul(gates[2].tanh()));
  return {gates[3].sigmoid().mul(next.tanh()), next};
}

void register_recurrent_cells(torch::Library& autograd) {
  for (const char* name : {"_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"})
    autograd.impl(name, torch::CppFunction::makeFromBoxedFunction<&fused_cell>());
}

}  // namespace torch_tpu::device
