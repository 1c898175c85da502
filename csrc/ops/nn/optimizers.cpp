// One parameter's part of a fused optimizer's step. device/kernels/optimizer.cpp has the schemas.
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

// What every optimizer does around its own rule. These are the first four parameters of each.
class Step {
 public:
  Step(Op& op, Value weight, Value grad, const Maybe& scale, const Maybe& overflowed, bool maximize)
      : op_(op), weight_(real_float(weight)), overflowed_(overflowed), grad_(state(grad)) {
    if (scale) {
      grad_ = grad_ / number(*scale);
      update(1, grad, grad_);
    }
    if (maximize) grad_ = -grad_;
  }

  Value weight() const { return widen(weight_); }
  Value gradient(const Maybe& decay) const {
    return decay ? grad_ + weight() * number(*decay) : grad_;
  }
  Value number(Value x) const { return reshape(convert(x, widened(weight_.dtype())), {}); }
  Value state(Value x) const {
    require(x.dims() == weight_.dims(), "a tensor of shape ", x.dims(),
            " does not match its weight");
    return convert(x, widened(weight_.dtype()));
  }

  void update(uint32_t parameter, Value old, Value next) const {
    op_.update(parameter, unless_skipped(old, next));
  }
  Value finish(Value next) const { return unless_skipped(weight_, next); }

 private:
  Value unless_skipped(Value old, Value next) const {
    next = convert(next, old.dtype());
    return overflowed_ ? select(eq(number(*overflowed_), 1), old, next) : next;
  }

  Op& op_;
  Value weight_;
  Maybe overflowed_;
  Value grad_;
};

// The rates are 1 - beta, which float32 holds far more accurately than it does beta.
Value adam(Value weight, Value grad, Maybe scale, Maybe overflowed, Value mean, Value square,
           Maybe largest, Value steps, Value lr, Value rate1, Value rate2, Value eps, Maybe decay,
           bool decoupled, bool maximize, Op& op) {
  const Step step(op, weight, grad, scale, overflowed, maximize);
  const Value g = step.gradient(decoupled ? std::nullopt : decay);
  const auto average = [&](Value old, Value fresh, Value rate) {
    return step.state(old) + step.number(rate) * (fresh - step.state(old));
  };
  const auto correction = [&](Value rate) {
    return -expm1(step.number(steps) * log1p(-step.number(rate)));
  };
  const Value first = average(mean, g, rate1);
  Value second = average(square, g * g, rate2);
  step.update(4, mean, first);
  step.update(5, square, second);
  if (largest) {
    second = maximum(step.state(*largest), second);
    step.update(6, *largest, second);
  }
  Value w = step.weight();
  if (decoupled && decay) w = w * (1 - step.number(lr) * step.number(*decay));
  return step.finish(w - step.number(lr) / correction(rate1) * first /
                             (sqrt(second) * rsqrt(correction(rate2)) + step.number(eps)));
}
LOWER("torch_tpu::adam_", adam);

Value sgd(Value weight, Value grad, Maybe scale, Maybe overflowed, Maybe velocity, Value lr,
          Value momentum, Value dampening, Value is_first, Maybe decay, bool nesterov,
          bool maximize, Op& op) {
  const Step step(op, weight, grad, scale, overflowed, maximize);
  Value g = step.gradient(decay);
  if (velocity) {
    const Value kept = step.number(momentum) * step.state(*velocity);
    const Value next = select(ne(is_first, 0), g, kept + (1 - step.number(dampening)) * g);
    step.update(4, *velocity, next);
    g = nesterov ? g + step.number(momentum) * next : next;
  }
  return step.finish(step.weight() - step.number(lr) * g);
}
LOWER("torch_tpu::sgd_", sgd);

Value adagrad(Value weight, Value grad, Maybe scale, Maybe overflowed, Value total, Value steps,
              Value lr, Value lr_decay, Value eps, Maybe decay, bool maximize, Op& op) {
  const Step step(op, weight, grad, scale, overflowed, maximize);
  const Value g = step.gradient(decay);
  const Value next = step.state(total) + g * g;
  step.update(4, total, next);
  const Value rate = step.number(lr) / (1 + (step.number(steps) - 1) * step.number(lr_decay));
  return step.finish(step.weight() - rate * g / (sqrt(next) + step.number(eps)));
}
LOWER("torch_tpu::adagrad_", adagrad);

}  // namespace
}  // namespace torch_tpu::ops
