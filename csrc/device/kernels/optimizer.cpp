// The fused optimizers, as one recorded op for each parameter, and GradScaler's two ops.
#include <ATen/ops/scalar_tensor.h>
#include <torch/library.h>

#include "device/dispatch/registration.h"
#include "device/kernels/composing.h"

namespace torch_tpu::device {
namespace {

using at::TensorList;

// The arguments that a step's parameters share. Each number enters the program once.
class Group {
 public:
  Group(TensorList weights, TensorList grads, const Maybe& scale, const Maybe& overflowed)
      : weights_(weights), grads_(grads) {
    TORCH_CHECK(!weights.empty(), "Tensor list must have at least one tensor.");
    const bool wide = std::ranges::any_of(
        weights, [](const Tensor& weight) { return weight.scalar_type() == at::kDouble; });
    options_ = weights[0].options().dtype(wide ? at::kDouble : at::kFloat);
    if (const Tensor* present = given(scale)) scale_ = number(*present);
    if (const Tensor* present = given(overflowed)) overflowed_ = number(*present);
  }

  Tensor number(double value) const { return at::scalar_tensor(value, options_); }
  Tensor number(const Tensor& value) const {
    return value.is_cpu() ? number(value.item<double>()) : value;
  }
  c10::IValue unless_zero(double value) const { return value == 0 ? c10::IValue() : number(value); }

  // A list of `state` may be empty, where the optimizer's options do without it.
  void step(const char* op, std::initializer_list<TensorList> state,
            const torch::jit::Stack& shared) const {
    const auto check = [&](TensorList list) {
      TORCH_CHECK(list.size() == weights_.size(),
                  "Tensor lists must have the same number of tensors, got ", weights_.size(),
                  " and ", list.size());
    };
    check(grads_);
    for (const TensorList list : state) {
      if (!list.empty()) check(list);
    }
    for (size_t i = 0; i < weights_.size(); ++i) {
      torch::jit::Stack arguments{weights_[i], grads_[i], scale_, overflowed_};
      for (const TensorList list : state)
        arguments.push_back(list.empty() ? c10::IValue() : list[i]);
      arguments.insert(arguments.end(), shared.begin(), shared.end());
      call_own(op, std::move(arguments));
    }
  }

 private:
  TensorList weights_, grads_;
  at::TensorOptions options_;
  c10::IValue scale_, overflowed_;
};

template <bool kDecoupled, typename Rate>
void adam(TensorList weights, TensorList grads, TensorList means, TensorList squares,
          TensorList largest, TensorList steps, Rate lr, double beta1, double beta2, double decay,
          double eps, bool amsgrad, bool maximize, const Maybe& scale, const Maybe& overflowed) {
  const Group group(weights, grads, scale, overflowed);
  group.step("torch_tpu::adam_", {means, squares, amsgrad ? largest : TensorList(), steps},
             {group.number(lr), group.number(1 - beta1), group.number(1 - beta2), group.number(eps),
              group.unless_zero(decay), kDecoupled, maximize});
}

template <typename Rate>
void sgd(TensorList weights, TensorList grads, TensorList velocities, double decay, double momentum,
         Rate lr, double dampening, bool nesterov, bool maximize, bool is_first, const Maybe& scale,
         const Maybe& overflowed) {
  const Group group(weights, grads, scale, overflowed);
  group.step("torch_tpu::sgd_", {momentum == 0 ? TensorList() : velocities},
             {group.number(lr), group.number(momentum), group.number(dampening),
              group.number(is_first ? 1 : 0), group.unless_zero(decay), nesterov, maximize});
}

template <typename Rate>
void adagrad(TensorList weights, TensorList grads, TensorList totals, TensorList steps, Rate lr,
             double lr_decay, double decay, double eps, bool maximize, const Maybe& scale,
             const Maybe& overflowed) {
  const Group group(weights, grads, scale, overflowed);
  group.step("torch_tpu::adagrad_", {totals, steps},
             {group.number(lr), group.number(lr_decay), group.number(eps), group.unless_zero(decay),
              maximize});
}

void check_and_unscale(TensorList grads, Tensor& overflowed, const Tensor& inverse_scale) {
  for (const Tensor& grad : grads) {
    overflowed.masked_fill_(grad.isfinite().all().logical_not(), 1);
    grad.mul_(inverse_scale.reshape({}));
  }
}

Tensor& update_scale(Tensor& scale, Tensor& successes, const Tensor& overflowed, double growth,
                     double backoff, int64_t interval) {
  const Tensor failed = overflowed.reshape({}).ne(0);
  const Tensor count = successes.add(1);
  const Tensor due = count.eq(interval);
  const Tensor grown = scale.mul(growth);
  const Tensor kept = grown.where(due.reshape({}).logical_and(grown.isfinite()), scale);
  successes.copy_(count.masked_fill(due.logical_or(failed), 0));
  return scale.copy_(scale.mul(backoff).where(failed, kept));
}

}  // namespace

void register_optimizer_kernels(torch::Library& aten, torch::Library& own) {
  const auto define = [&](const std::string& name, const std::string& rest) {
    own.def((name + "(Tensor(a!) self, Tensor(b!) grad, Tensor? scale, Tensor? overflowed, " +
             rest + ", bool maximize) -> Tensor(a!)")
                .c_str());
  };
  define("adam_",
         "Tensor(c!) mean, Tensor(d!) square, Tensor(e!)? largest, Tensor steps, Tensor lr, "
         "Tensor rate1, Tensor rate2, Tensor eps, Tensor? decay, bool decoupled");
  define("sgd_",
         "Tensor(c!)? velocity, Tensor lr, Tensor momentum, Tensor dampening, Tensor is_first, "
         "Tensor? decay, bool nesterov");
  define("adagrad_",
         "Tensor(c!) total, Tensor steps, Tensor lr, Tensor lr_decay, Tensor eps, Tensor? decay");
  aten.impl("_fused_adam_", TORCH_FN((adam<false, double>)));
  aten.impl("_fused_adam_.tensor_lr", TORCH_FN((adam<false, const Tensor&>)));
  aten.impl("_fused_adamw_", TORCH_FN((adam<true, double>)));
  aten.impl("_fused_adamw_.tensor_lr", TORCH_FN((adam<true, const Tensor&>)));
  aten.impl("_fused_sgd_", TORCH_FN(sgd<double>));
  aten.impl("_fused_sgd_.tensor_lr", TORCH_FN(sgd<const Tensor&>));
  aten.impl("_fused_adagrad_", TORCH_FN(adagrad<double>));
  aten.impl("_fused_adagrad_.tensor_lr", TORCH_FN(adagrad<const Tensor&>));
  aten.impl("_amp_foreach_non_finite_check_and_unscale_", TORCH_FN(check_and_unscale));
  aten.impl("_amp_update_scale_", TORCH_FN(update_scale));
}

}  // namespace torch_tpu::device
