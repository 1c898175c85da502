// Elementwise functions of one tensor.
#include <cmath>
#include <numbers>

#include "ops/exact.h"

namespace torch_tpu::ops {
namespace {

using std::numbers::ln10;
using std::numbers::ln2;

POINTWISE("neg", Exact, [](Value x) { return -x; });
POINTWISE("abs", Exact, [](Value x) { return abs(x); });
POINTWISE("_conj_physical", Exact, [](Value x) { return conj(x); });
POINTWISE("reciprocal", Float, [](Value x) { return 1 / x; });
POINTWISE("sqrt", Float, [](Value x) { return sqrt(x); });
POINTWISE("rsqrt", Float, [](Value x) { return rsqrt(x); });
POINTWISE("exp", Float, [](Value x) { return exp(x); });
POINTWISE("expm1", Float, [](Value x) { return expm1(x); });
POINTWISE("log", Float, [](Value x) { return log(x); });
POINTWISE("log1p", Float, [](Value x) { return log1p(x); });
POINTWISE("log2", Float, [](Op& op, Value x) { return exact_log2(op, x); });
POINTWISE("log10", Float, [](Value x) { return log(x) / ln10; });
POINTWISE("sin", Float, [](Value x) { return sin(x); });
POINTWISE("cos", Float, [](Value x) { return cos(x); });
POINTWISE("tan", Float, [](Value x) { return tan(x); });
POINTWISE("tanh", Float, [](Value x) { return tanh(x); });
POINTWISE("asin", Float, [](Value x) { return chlo("chlo.asin", {x}); });
POINTWISE("acos", Float, [](Value x) { return chlo("chlo.acos", {x}); });
POINTWISE("atan", Float, [](Value x) { return chlo("chlo.atan", {x}); });
POINTWISE("asinh", Float, [](Value x) { return chlo("chlo.asinh", {x}); });
POINTWISE("acosh", Float, [](Value x) { return chlo("chlo.acosh", {x}); });
POINTWISE("atanh", Float, [](Value x) { return chlo("chlo.atanh", {x}); });
POINTWISE("erf", Float, [](Value x) { return erf(x); });
POINTWISE("erfc", Float, [](Value x) { return chlo("chlo.erfc", {x}); });

// XLA adds log(1/2) to the exponent, which costs a large argument ten roundings.
template <bool kOdd>
Value hyperbolic(Value x) {
  const Value general = chlo(kOdd ? "chlo.sinh" : "chlo.cosh", {x});
  if (is_complex(x.dtype())) return general;
  const Value rise = exp(abs(x));
  const Value size = (kOdd ? rise - 1 / rise : rise + 1 / rise) / 2;
  return select((abs(x) > 2) & (rise < kInfinity), kOdd ? sign(x) * size : size, general);
}
POINTWISE("sinh", Float, hyperbolic<true>);
POINTWISE("cosh", Float, hyperbolic<false>);

// XLA's approximation loses digits in the tails. One step of Newton's method restores them.
POINTWISE("erfinv", Float, [](Value x) {
  const Value y = chlo("chlo.erf_inv", {x});
  const Value excess = (1 - abs(x)) - chlo("chlo.erfc", {abs(y)});
  const Value step = excess * exp(y * y) * (0.5 / std::numbers::inv_sqrtpi);
  return select((abs(x) > 0.5) & (abs(x) < 1), y - sign(x) * step, y);
});

POINTWISE("exp2", Float, [](Op& op, Value x) {
  return is_complex(x.dtype()) ? exp(x * ln2) : exact_power(op, scalar_like(x, 2), x);
});

POINTWISE("sign sgn", Exact, [](Value x) {
  if (is_complex(x.dtype())) return sign(x);
  if (x.dtype() == DType::Bool) return x;
  return convert(x > 0, x.dtype()) - convert(x < 0, x.dtype());
});

POINTWISE("floor", Widened, [](Value x) { return is_integer(x.dtype()) ? x : floor(x); });
POINTWISE("ceil", Widened, [](Value x) { return is_integer(x.dtype()) ? x : ceil(x); });
POINTWISE("trunc", Widened, [](Value x) { return is_integer(x.dtype()) ? x : trunc(x); });
POINTWISE("frac", Widened, [](Value x) { return x - trunc(x); });
POINTWISE("round", Widened,
          [](Value x) { return is_integer(x.dtype()) ? x : round_nearest_even(x); });

POINTWISE("round.decimals", Widened, [](Op& op, Value x, int64_t decimals) {
  // The barrier keeps XLA from folding the unit into the ops around it.
  const Value unit =
      optimization_barrier({scalar_like(real_float(x), std::pow(10, std::abs(decimals)))})[0];
  return decimals < 0 ? round_nearest_even(exact_quotient(op, x, unit)) * unit
                      : exact_quotient(op, round_nearest_even(x * unit), unit);
});

POINTWISE("angle", Float, [](Value x) {
  if (is_complex(x.dtype())) return atan2(imag(x), real(x));
  return select(is_nan(x), x, convert(x < 0, x.dtype()) * std::numbers::pi);
});

// A TPU's float64 does not have IEEE's bits, so the exponent is searched for by exact scalings.
Values frexp_by_scaling(const Target& target, Value x) {
  Value fraction = x;
  Value exponent = full(x.builder(), {DType::I32, x.dims()}, 0);
  const auto scale_where = [&](Value holds, int bits) {
    fraction = select(holds, fraction * std::ldexp(1.0, -bits), fraction);
    exponent = select(holds, exponent + bits, exponent);
  };
  for (int bits = target.has_float64_range ? 512 : 64; bits > 0; bits /= 2) {
    scale_where(abs(fraction) >= std::ldexp(1.0, bits), bits);
    scale_where(abs(fraction) < std::ldexp(1.0, -bits), -bits);
  }
  scale_where(abs(fraction) >= 1, 1);
  return {fraction, select((abs(x) > 0) & (abs(x) < kInfinity), exponent, 0)};
}

LOWER(
    "frexp.Tensor",
    [](Op& op, Value input) {
      if (real_float(input).dtype() == DType::F64) return frexp_by_scaling(op.target(), input);
      const Value x = widen(input);
      const Value bits = bitcast_convert(x, DType::I32);
      const Value biased = shift_right_logical(bits, 23) & 0xff;
      const Value normal = (biased > 0) & (biased < 0xff);
      const Value fraction = bitcast_convert((bits & ~0x7f800000) | (126 << 23), DType::F32);
      return Values{convert(select(normal, fraction, x), input.dtype()),
                    select(normal, biased - 126, 0)};
    },
    Strides::Pointwise);

Value nan_to_num(Op& op, Value x, std::optional<double> nan, std::optional<double> positive,
                 std::optional<double> negative) {
  if (!is_inexact(x.dtype())) return x;
  accept_only(is_float(x.dtype()) && byte_size(x.dtype()) > 1, "not implemented for ", x.dtype());
  const double largest = largest_finite(op.target().range_of(x.dtype()));
  const Value finite = select(eq(x, highest(x.dtype())), positive.value_or(largest),
                              select(eq(x, lowest(x.dtype())), negative.value_or(-largest), x));
  return select(is_nan(x), nan.value_or(0), finite);
}
POINTWISE("nan_to_num", Exact, nan_to_num);

}  // namespace
}  // namespace torch_tpu::ops
