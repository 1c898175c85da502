// Attention's gradient where autograd is to differentiate it again. That holds all the scores.
#include <ATen/TensorOperators.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/ones.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>

#include "device/dispatch/registration.h"
#include "device/kernels/composing.h"

namespace torch_tpu::device {
namespace {

// The places of the op's arguments that are used here.
enum GradientArgument : uint8_t {
  kGrad,
  kQueryInput,
  kKeyInput,
  kValueInput,
  kBias,
  kDropout = 12,
  kCausal,
  kSeed,
  kOffset,
  kScale
};

std::vector<Tensor> written_out(std::span<const c10::IValue> arguments) {
  const auto wide = [&](GradientArgument place) {
    const Tensor& x = arguments[place].toTensor();
    return x.to(c10::promoteTypes(x.scalar_type(), at::kFloat));
  };
  const Tensor grad = wide(kGrad);
  const Tensor query = wide(kQueryInput);
  const int64_t group = query.size(1) / arguments[kKeyInput].toTensor().size(1);
  const Tensor key = wide(kKeyInput).repeat_interleave(group, 1);
  const Tensor value = wide(kValueInput).repeat_interleave(group, 1);
  const double scale =
      arguments[kScale].toOptional<double>().value_or(1 / std::sqrt(query.size(3)));
  const Maybe bias = arguments[kBias].toOptional<Tensor>();

  Tensor scores = query.matmul(key.mT()) * scale;
  if (given(bias) != nullptr) scores = scores + wide(kBias);
  if (arguments[kCausal].toBool()) {
    const Tensor later =
        at::ones(scores.sizes().slice(2), query.options().dtype(at::kBool)).triu(1);
    scores = scores.masked_fill(later, -std::numeric_limits<double>::infinity());
  }
  const Tensor weights = at::_safe_softmax(scores, -1);
  Tensor factors = query.new_ones({});
  if (arguments[kDropout].toDouble() > 0) {
    factors = call_own("torch_tpu::attention_dropout",
                       {arguments[kQueryInput].toTensor().detach(),
                        arguments[kKeyInput].toTensor().detach(), arguments[kDropout],
                        arguments[kSeed], arguments[kOffset]})[0]
                  .toTensor();
  }
  const Tensor for_weights = grad.matmul(value.mT()) * factors;
  const Tensor for_scores = weights * (for_weights - (for_weights * weights).sum(-1, true));

  const auto of_group = [&](const Tensor& x) { return x.unflatten(1, {-1, group}).sum(2); };
  std::vector gradients{for_scores.matmul(key) * scale,
                        of_group(for_scores.mT().matmul(query) * scale),
                        of_group((weights * factors).mT().matmul(grad))};
  if (const Tensor* learnt = given(bias))
    gradients.push_back(for_scores.sum_to_size(learnt->sizes()));
  for (size_t i = 0; i < gradients.size(); ++i)
    gradients[i] = gradients[i].to(arguments[kQueryInput + i].toTensor().scalar_type());
  gradients.resize(4);
  return gradients;
}

void attention_gradient(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const auto arguments = std::span(*stack).last(count);
  const auto is_taped = [](const c10::IValue& x) {
    return x.isTensor() && x.toTensor().defined() &&
           ((at::GradMode::is_enabled() && x.toTensor().requires_grad()) ||
            x.toTensor()._fw_grad(0).defined());
  };
  if (std::ranges::none_of(arguments, is_taped)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    return;
  }
  const std::vector<Tensor> gradients = written_out(arguments);
  stack->resize(stack->size() - count);
  stack->insert(stack->end(), gradients.begin(), gradients.end());
}

}  // namespace

void register_attention_gradient(torch::Library& autograd) {
  autograd.impl("_scaled_dot_product_fused_attention_overrideable_backward",
                torch::CppFunction::makeFromBoxedFunction<&attention_gradient>());
}

}  // namespace torch_tpu::device
