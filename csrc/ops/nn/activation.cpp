// Activation functions and their gradients.
#include <numbers>

#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

// The annotation that holds a ReLU's input.
constexpr const char* kRectified = "rectified";

POINTWISE("relu", Exact, [](Op& op, Value x) {
  accept_only(x.dtype() != DType::Bool, "Boolean inputs not supported for relu");
  const Value y = maximum(x, 0);
  // Between two linear layers, every use of the result, gradients included, can take it rounded.
  // Storing it so halves its traffic.
  if (op.target().is_short_of_bandwidth && annotated(x, kOnePassMatmul)) {
    const Value stored = optimization_barrier({convert(y, DType::BF16)})[0];
    x.builder().annotate(y, kRounded, {convert(stored, y.dtype())});
  } else if (op.target().has_matrix_unit && x.rank() > 3) {
    // In a convolutional network the gradient's mask is cheaper from the input, which follows from
    // what the normalisation's gradient reads anyway.
    x.builder().annotate(y, kRectified, {x});
  }
  return y;
});
POINTWISE("threshold", Exact,
          [](Value x, Value limit, Value fill) { return select(x <= limit, fill, x); });
POINTWISE("threshold_backward", Exact, [](Value grad, Value x, double limit) {
  if (limit == 0) {
    const Value input = annotated(x, kRectified);
    x = input ? input : rounded_if_cheaper(x);
  }
  return select(x <= limit, 0, grad);
});

POINTWISE("leaky_relu", Widened,
          [](Value x, Value slope) { return select(real_float(x) > 0, x, x * slope); });
POINTWISE("leaky_relu_backward", Widened,
          [](Value grad, Value x, double slope) { return select(x > 0, grad, grad * slope); });

POINTWISE("sigmoid", Float, [](Value x) { return logistic(x); });
POINTWISE("sigmoid_backward", Widened,
          [](Value grad, Value y) { return grad * conj((1 - y) * y); });
POINTWISE("tanh_backward", Widened, [](Value grad, Value y) { return grad * conj(1 - y * y); });

POINTWISE("silu", Widened, [](Value x) { return x * logistic(x); });
POINTWISE("silu_backward", Widened, [](Value grad, Value x) {
  const Value s = logistic(real_float(x));
  return grad * s * (1 + x * (1 - s));
});

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
constexpr double kSqrt2OverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kCubic = 0.044715;

bool uses_tanh(std::string_view approximate) {
  require(approximate == "none" || approximate == "tanh", "approximate must be none or tanh");
  return approximate == "tanh";
}

// 2 * P(X <= x) - 1, for a standard normal X.
Value centred_cdf(Value x, bool approximate) {
  if (approximate) return tanh(kSqrt2OverPi * (x + kCubic * x * x * x));
  return erf(x * kSqrtHalf);
}

POINTWISE("gelu", Widened, [](Value x, std::string_view approximate) {
  return 0.5 * x * (1 + centred_cdf(real_float(x), uses_tanh(approximate)));
});
POINTWISE("gelu_backward", Widened, [](Value grad, Value x, std::string_view approximate) {
  const Value c = centred_cdf(real_float(x), uses_tanh(approximate));
  const Value slope =
      uses_tanh(approximate) ? (1 - c * c) * (1 + 3 * kCubic * x * x) : exp(-0.5 * x * x);
  return grad * (0.5 * (1 + c) + 0.5 * kSqrt2OverPi * x * slope);
});

POINTWISE("elu", Widened, [](Value x, Value alpha, Value scale, Value input_scale) {
  return select(real_float(x) <= 0, expm1(x * input_scale) * (alpha * scale), x * scale);
});
POINTWISE("elu_backward", Widened,
          [](Value grad, double alpha, double scale, double input_scale, bool is_result, Value x) {
            const Value negative =
                is_result ? x + alpha * scale : alpha * scale * exp(x * input_scale);
            return grad * select(x <= 0, input_scale * negative, scale);
          });

POINTWISE("softplus", Widened, [](Value x, Value beta, Value limit) {
  return select(real_float(x) * beta > limit, x, log1p(exp(x * beta)) / beta);
});
POINTWISE("softplus_backward", Widened, [](Value grad, Value x, Value beta, Value limit) {
  return select(x * beta > limit, grad, grad * logistic(x * beta));
});

POINTWISE("hardtanh", Exact, [](Op& op, Value x, Operand low, Operand high) {
  accept_only(is_float(x.dtype()) || is_integer(x.dtype()), "not implemented for ", x.dtype());
  if (is_unsigned(x.dtype())) {
    op.guard([a = low.index(), b = high.index()](std::span<const Number> numbers) {
      require(numbers[a].real > -1 && numbers[b].real > -1,
              "cannot do hardtanh on an unsigned type with negative limits");
    });
  }
  return clamp(low.to(x.dtype()), x, high.to(x.dtype()));
});
POINTWISE("hardtanh_backward", Widened, [](Value grad, Value x, Value low, Value high) {
  return select((x <= low) | (x >= high), 0, grad);
});

Value softplus(Value x) { return log_add_exp(real_float(x), scalar_like(x, 0)); }

POINTWISE("mish", Widened, [](Value x) { return x * tanh(softplus(x)); });
POINTWISE("mish_backward", Widened, [](Value grad, Value x) {
  const Value t = tanh(softplus(x));
  return grad * (t + x * logistic(x) * (1 - t * t));
});

// As on CUDA, the buffer for the gradient is empty.
LOWER(
    "log_sigmoid_forward",
    [](Value x) {
      return Values{convert(-softplus(-widen(x)), x.dtype()),
                    full(x.builder(), {x.dtype(), {0}}, 0)};
    },
    Strides::LikeFirst);
LOWER(
    "log_sigmoid_backward",
    [](Value grad, Value x) { return convert(widen(grad) * logistic(-widen(x)), x.dtype()); },
    Strides::LikeFirst);

POINTWISE("hardshrink", Exact,
          [](Value x, Value limit) { return select(abs(real_float(x)) <= limit, 0, x); });
POINTWISE("softshrink", Widened, [](Value x, double limit) {
  return select(abs(real_float(x)) <= limit, 0, x - sign(x) * limit);
});
POINTWISE("hardshrink_backward softshrink_backward", Exact,
          [](Value grad, Value x, Value limit) { return select(abs(x) <= limit, 0, grad); });

POINTWISE("_prelu_kernel", Widened,
          [](Value x, Value slope) { return select(real_float(x) > 0, x, x * slope); });
LOWER(
    "_prelu_kernel_backward",
    [](Value grad, Value x, Value slope) {
      return Values{select(x > 0, grad, grad * slope), select(x > 0, 0, grad * x)};
    },
    Strides::Pointwise);

Values halves(Value x, int64_t axis) {
  const int64_t half = real_float(x).size(axis) / 2;
  return {widen(slice_in_dim(x, axis, 0, half)), widen(slice_in_dim(x, axis, half, 2 * half))};
}
LOWER("glu", [](Value x, int64_t dim) {
  const Values parts = halves(x, wrap_dim(dim, x.rank()));
  return parts[0] * logistic(parts[1]);
});
LOWER("glu_backward", [](Value grad, Value x, int64_t dim) {
  const int64_t axis = wrap_dim(dim, x.rank());
  const Values parts = halves(x, axis);
  const Value gate = logistic(parts[1]);
  const Value gated = widen(grad) * gate;
  return convert(concatenate({gated, gated * parts[0] * (1 - gate)}, axis), x.dtype());
});
LOWER("glu_jvp", [](Value y, Value x, Value dx, int64_t dim) {
  const int64_t axis = wrap_dim(dim, x.rank());
  const Value gate = logistic(halves(x, axis)[1]);
  const Values steps = halves(dx, axis);
  return convert(steps[0] * gate + widen(y) * (1 - gate) * steps[1], x.dtype());
});
LOWER("glu_backward_jvp",
      [](Value /*grad_x*/, Value grad, Value x, Value dgrad, Value dx, int64_t dim) {
        const int64_t axis = wrap_dim(dim, x.rank());
        const Values parts = halves(x, axis);
        const Values steps = halves(dx, axis);
        const Value gate = logistic(parts[1]);
        const Value gated = widen(grad) * gate;
        const Value first = widen(dgrad) * gate + gated * (1 - gate) * steps[1];
        const Value second = first * parts[0] + gated * (steps[0] - parts[0] * gate * steps[1]);
        return convert(concatenate({first, second * (1 - gate)}, axis), x.dtype());
      });

POINTWISE("hardsigmoid", Widened, [](Value x) { return clamp(0, real_float(x) + 3, 6) / 6; });
POINTWISE("hardsigmoid_backward", Widened,
          [](Value grad, Value x) { return select((x > -3) & (x < 3), grad / 6, 0); });
POINTWISE("hardswish", Widened, [](Value x) { return x * clamp(0, real_float(x) + 3, 6) / 6; });
POINTWISE("hardswish_backward", Widened, [](Value grad, Value x) {
  return select(x <= -3, 0, select(x < 3, grad * (x / 3 + 0.5), grad));
});

}  // namespace
}  // namespace torch_tpu::ops
