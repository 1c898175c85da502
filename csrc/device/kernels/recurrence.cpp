#include "device/kernels/recurrence.h"

#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <array>
#include <span>

#include "device/kernels/composing.h"

namespace torch_tpu::device {
namespace {

using torch::autograd::AutogradContext;

Maybe maybe(const Tensor& tensor) { return tensor.defined() ? Maybe(tensor) : std::nullopt; }

// The next hidden and cell state.
Tensors step(const Recurrence& layer, const Tensor& inputs, const Tensor& hidden,
             const Tensor& memory) {
  if (layer.cell == "gru")
    return {gru_cell(inputs, at::linear(hidden, layer.weight, layer.extra), hidden)};
  const Tensor sum = inputs.add(at::linear(hidden, layer.weight));
  if (layer.cell != "lstm") return {layer.cell == "rnn_tanh" ? sum.tanh() : sum.relu()};
  Tensors next = lstm_cell(sum, memory);
  if (layer.extra.defined()) next[0] = at::linear(next[0], layer.extra);
  return next;
}

// The same results from ordinary ops, whose gradients have gradients.
Tensors unrolled(const Recurrence& layer) {
  const int64_t length = layer.inputs.size(0);
  Tensors state{layer.hidden};
  if (layer.memory.defined()) state.push_back(layer.memory);
  Tensors series(length);
  for (int64_t i = 0; i < length; ++i) {
    const int64_t t = layer.reversed ? length - 1 - i : i;
    const Tensors next = step(layer, layer.inputs[t], state[0], state.back());
    for (size_t k = 0; k < state.size(); ++k) {
      state[k] = layer.active.defined() ? next[k].where(layer.active[t], state[k]) : next[k];
    }
    series[t] = state[0];
  }
  state.push_back(at::stack(series));
  return state;
}

Tensors differentiable_gradients(Recurrence layer, const Tensors& grads) {
  // Aliases, so that an operand's gradient leaves out what reaches it through another operand.
  const std::array operands{&layer.inputs, &layer.weight, &layer.hidden, &layer.memory,
                            &layer.extra};
  const auto is_wanted = [](const Tensor* each) {
    return each->defined() && each->requires_grad();
  };
  Tensors wanted;
  for (Tensor* operand : operands) {
    if (is_wanted(operand)) wanted.push_back(*operand = operand->alias());
  }
  const Tensors results = unrolled(layer);
  Tensor total = results[0].new_zeros({});
  for (size_t i = 0; i < results.size(); ++i) total = total.add(results[i].mul(grads[i]).sum());
  const Tensors found = torch::autograd::grad({total}, wanted, {}, true, true, true);
  Tensors all;
  auto next = found.begin();
  for (const Tensor* operand : operands) all.push_back(is_wanted(operand) ? *next++ : Tensor());
  return all;
}

struct Loop : torch::autograd::Function<Loop> {
  static constexpr int kOperands = 6;

  static Tensors forward(AutogradContext* context, const Tensor& inputs, const Tensor& weight,
                         const Tensor& hidden, const Maybe& memory, const Maybe& extra,
                         const Maybe& active, const std::string& cell, bool reversed) {
    Tensors saved{inputs,
                  weight,
                  hidden,
                  memory.value_or(Tensor()),
                  extra.value_or(Tensor()),
                  active.value_or(Tensor())};
    for (const c10::IValue& result :
         call_own("torch_tpu::recurrence",
                  {cell, reversed, inputs, weight, hidden, memory, extra, active})) {
      saved.push_back(result.toTensor());
    }
    context->save_for_backward(saved);
    context->saved_data["cell"] = cell;
    context->saved_data["reversed"] = reversed;
    const auto results = std::span(saved).subspan(kOperands);
    return memory ? Tensors{results[0], results[1], results[2]} : Tensors{results[0], results[2]};
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const Tensors saved = context->get_saved_variables();
    const Recurrence layer{context->saved_data["cell"].toStringRef(),
                           context->saved_data["reversed"].toBool(),
                           saved[0],
                           saved[1],
                           saved[2],
                           saved[3],
                           saved[4],
                           saved[5]};
    Tensors results;
    if (c10::GradMode::is_enabled()) {
      results = differentiable_gradients(layer, grads);
    } else {
      const auto kept = std::span(saved).subspan(kOperands);
      for (const c10::IValue& result :
           call_own("torch_tpu::recurrence_backward",
                    {layer.cell, layer.reversed, grads[0],
                     maybe(grads.size() == 3 ? grads[1] : Tensor()), grads.back(), layer.weight,
                     layer.hidden, maybe(layer.extra), maybe(layer.active), maybe(kept[1]), kept[2],
                     maybe(kept[3]), maybe(kept[4])})) {
        results.push_back(result.toTensor());
      }
    }
    results.resize(kOperands + 2);
    return results;
  }
};

}  // namespace

Tensors Recurrence::run() const {
  return Loop::apply(inputs, weight, hidden, maybe(memory), maybe(extra), maybe(active), cell,
                     reversed);
}

// ops/nn/recurrent.cpp says what the results are.
void define_recurrences(torch::Library& own) {
  own.def(
      "recurrence(str cell, bool reversed, Tensor inputs, Tensor weight, Tensor hidden, Tensor? "
      "memory, Tensor? extra, Tensor? active) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  own.def(
      "recurrence_backward(str cell, bool reversed, Tensor grad_hidden, Tensor? grad_memory, "
      "Tensor grad_states, Tensor weight, Tensor first_hidden, Tensor? extra, Tensor? active, "
      "Tensor? last_memory, Tensor states, Tensor? memories, Tensor? activations) -> (Tensor, "
      "Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace torch_tpu::device
