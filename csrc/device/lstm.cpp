// torch.lstm as one loop a layer. PyTorch's own composition records each time step apart, which
// makes the program, and its compile, as long as the sequence.
#include <ATen/Context.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/lstm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "device/bridge.h"
#include "device/composing.h"
#include "device/registration.h"

namespace torch_tpu::device {
namespace {

using torch::autograd::AutogradContext;
using Tensors = std::vector<at::Tensor>;

Tensors tensors_of(const torch::jit::Stack& values) {
  Tensors tensors;
  for (const c10::IValue& value : values) tensors.push_back(value.toTensor());
  return tensors;
}

// One layer in one direction. Gives the last hidden and cell state, and every hidden state.
struct Layer : torch::autograd::Function<Layer> {
  static Tensors forward(AutogradContext* context, const at::Tensor& inputs,
                         const at::Tensor& hidden, const at::Tensor& cell, const at::Tensor& weight,
                         bool reversed) {
    const Tensors out =
        tensors_of(call_own("torch_tpu::lstm", {inputs, hidden, cell, weight, reversed}));
    context->save_for_backward({hidden, out[1], out[2], out[3], out[4], weight});
    context->saved_data["reversed"] = reversed;
    return {out[0], out[1], out[2]};
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !c10::GradMode::is_enabled(),
        "The fused LSTM has no second derivative. As on CUDA, run its forward "
        "pass under torch.backends.cudnn.flags(enabled=False) for one.");
    torch::jit::Stack arguments(grads.begin(), grads.end());
    for (const at::Tensor& saved : context->get_saved_variables()) arguments.emplace_back(saved);
    arguments.push_back(context->saved_data["reversed"]);
    Tensors results = tensors_of(call_own("torch_tpu::lstm_backward", std::move(arguments)));
    results.emplace_back();
    return results;
  }
};

// Anything else, mistakes included, goes to PyTorch's composition.
bool fuses(const at::Tensor& input, at::TensorList state, at::TensorList parameters, int64_t cells,
           int64_t batch_axis, bool has_biases) {
  const auto ordinary = [&](const at::Tensor& tensor) {
    return tensor.device() == input.device() && tensor.scalar_type() == input.scalar_type() &&
           !at::isTensorSubclassLike(tensor) && !tensor._fw_grad(0).defined() && tensor.numel() > 0;
  };
  return at::globalContext().userEnabledCuDNN() && input.dim() == 3 && input.is_floating_point() &&
         ordinary(input) && std::ranges::all_of(state, ordinary) &&
         std::ranges::all_of(parameters, ordinary) && state.size() == 2 && cells > 0 &&
         std::ssize(parameters) == cells * (has_biases ? 4 : 2) &&
         state[0].sizes() == state[1].sizes() &&
         state[0].sizes() ==
             c10::IntArrayRef{cells, input.size(batch_axis), parameters[1].size(-1)};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm(const at::Tensor& input, at::TensorList state,
                                                    at::TensorList parameters, bool has_biases,
                                                    int64_t layers, double dropout, bool train,
                                                    bool bidirectional, bool batch_first) {
  const int64_t directions = bidirectional ? 2 : 1;
  if (!fuses(input, state, parameters, layers * directions, batch_first ? 0 : 1, has_biases)) {
    return at::compositeimplicitautograd::lstm(input, state, parameters, has_biases, layers,
                                               dropout, train, bidirectional, batch_first);
  }
  at::Tensor x = batch_first ? input.transpose(0, 1).contiguous() : input;
  Tensors hidden;
  Tensors cells;
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (layer > 0) x = at::dropout(x, dropout, train);
    Tensors outputs;
    for (int64_t i = layer * directions; i < (layer + 1) * directions; ++i) {
      const at::TensorList own = parameters.slice(i * (has_biases ? 4 : 2));
      const at::Tensor gates =
          at::linear(x, own[0], has_biases ? own[2].add(own[3]) : at::Tensor());
      const Tensors out =
          Layer::apply(gates, state[0][i], state[1][i], own[1], i % directions == 1);
      hidden.push_back(out[0]);
      cells.push_back(out[1]);
      outputs.push_back(out[2]);
    }
    x = at::cat(outputs, 2);
  }
  return {batch_first ? x.transpose(0, 1) : x, at::stack(hidden), at::stack(cells)};
}

}  // namespace

void register_lstm(torch::Library& aten, torch::Library& autograd, torch::Library& own) {
  own.def(
      "lstm(Tensor inputs, Tensor hidden, Tensor cell, Tensor weight, bool reversed) -> (Tensor, "
      "Tensor, Tensor, Tensor, Tensor)");
  own.def(
      "lstm_backward(Tensor grad_hidden, Tensor grad_cell, Tensor grad_states, Tensor "
      "first_hidden, Tensor last_cell, Tensor states, Tensor cells, Tensor activations, Tensor "
      "weight, bool reversed) -> (Tensor, Tensor, Tensor, Tensor)");
  aten.impl("lstm.input", TORCH_FN(lstm));
  autograd.impl("lstm.input", TORCH_FN(lstm));
}

}  // namespace torch_tpu::device
