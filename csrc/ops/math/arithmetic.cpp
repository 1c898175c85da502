// Elementwise arithmetic of two and three operands.
#include <numbers>

#include "ops/exact.h"
#include "ops/permutations.h"

namespace torch_tpu::ops {
namespace {

POINTWISE("add.Tensor add.Scalar", Single, [](Value a, Value b, Factor k) { return a + k * b; });
POINTWISE("mul.Tensor mul.Scalar", Single, [](Value a, Value b) { return a * b; });
POINTWISE("div.Tensor div.Scalar", Float, [](Value a, Value b) { return a / b; });
POINTWISE("addcmul", Widened, [](Value x, Value a, Value b, Factor k) { return x + k * a * b; });
POINTWISE("addcdiv", Widened, [](Value x, Value a, Value b, Factor k) { return x + k * a / b; });
POINTWISE("atan2", Float, [](Value y, Value x) { return atan2(y, x); });

Value subtract(Op& op, Value a, Value b, Factor k) {
  accept_only(!op.operation().has_boolean_operand, "subtraction of a bool is not supported");
  return a - k * b;
}
POINTWISE("sub.Tensor sub.Scalar", Single, subtract);
POINTWISE("rsub.Tensor rsub.Scalar", Widened,
          [](Op& op, Value a, Value b, Factor k) { return subtract(op, b, a, k); });

POINTWISE("lerp.Scalar lerp.Tensor", Widened, [](Value from, Value to, Value weight) {
  accept_only(is_inexact(from.dtype()), "expected floats");
  // Measured from the nearer end, so that weights 0 and 1 give the ends exactly.
  const Value near = abs(weight) < 0.5;
  return select(near, weight, weight - 1) * (to - from) + select(near, from, to);
});

POINTWISE("xlogy.Tensor", Float, [](Value x, Value y) {
  accept_floats(x.dtype());
  return select(eq(x, 0) & ~is_nan(y), 0, x * log(y));
});

Value truncated_remainder(Op& op, Value a, Value b) {
  if (is_integer(b.dtype()) && a.numel() > 0)
    op.check(ne(b, 0), Error::Kind::Runtime, "ZeroDivisionError");
  return exact_remainder(op, a, b);
}
POINTWISE("fmod.Tensor fmod.Scalar", Exact, truncated_remainder);

// Whether flooring a quotient differs from truncating it.
Value rounds_down(Value rest, Value divisor) { return ne(rest, 0) & ne(rest < 0, divisor < 0); }

POINTWISE("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", Exact,
          [](Op& op, Value a, Value b) {
            const Value rest = truncated_remainder(op, a, b);
            return select(rounds_down(rest, b), rest + b, rest);
          });

Value floor_divide(Op& op, Value a, Value b) {
  const Value rest = truncated_remainder(op, a, b);
  const Value step = convert(rounds_down(rest, b), a.dtype());
  if (is_integer(a.dtype())) {
    const Value whole = a / b - step;
    op.builder().annotate(whole, kQuotient, {a, b});
    return whole;
  }
  // The quotient is a whole number up to rounding. As on the CPU, a half goes down.
  const Value quotient = exact_quotient(op, a - rest, b) - step;
  const Value whole = floor(quotient) + convert(quotient - floor(quotient) > 0.5, a.dtype());
  return select(eq(b, 0), a / b, select(eq(whole, 0), a / b * 0, whole));
}
POINTWISE("floor_divide floor_divide.Scalar", Widened, floor_divide);

Value divide(Op& op, Value a, Value b, std::optional<std::string_view> rounding) {
  if (!rounding) return a / b;
  if (*rounding == "floor") return floor_divide(op, a, b);
  if (is_integer(a.dtype())) return (a - truncated_remainder(op, a, b)) / b;
  return trunc(widen(convert(exact_quotient(op, a, b), op.result().dtype)));
}
POINTWISE("div.Tensor_mode", Widened, divide);

Value integer_power(Value base, Value exponent) {
  // By squaring. XLA's own power looks at only the low bits of an integer exponent.
  const int64_t width = 8 * byte_size(base.dtype());
  const Dims dims = broadcast_shapes(base.dims(), exponent.dims());
  const Values start{full(base.builder(), {base.dtype(), dims}, 1), broadcast_to(base, dims),
                     broadcast_to(exponent, dims)};
  const Value result = for_loop(width, start, [](Value, const Values& s) {
    return Values{select(ne(s[2] & 1, 0), s[0] * s[1], s[0]), s[1] * s[1],
                  shift_right_logical(s[2], 1)};
  })[0];
  if (is_unsigned(base.dtype())) return result;
  return select((exponent < 0) & ne(abs(base), 1), 0, result);
}

Value pow(Op& op, Value base, Value exponent) {
  if (is_integer(base.dtype())) return integer_power(base, exponent);
  if (!is_complex(base.dtype())) return exact_power(op, base, exponent);
  return select(eq(base, 0) & (real(exponent) > 0), 0, exp(exponent * log(base)));
}
POINTWISE("pow.Tensor_Tensor pow.Scalar", Widened, pow);

POINTWISE("pow.Tensor_Scalar", Widened, [](Op& op, Value x, Number exponent) {
  const double n = exponent.real;
  if (exponent.imag != 0)
    return pow(op, x, complex(scalar_like(real(x), n), scalar_like(real(x), exponent.imag)));
  if (n == 0) return full_like(x, 1);
  if (n == 1) return x;
  if (n == 2) return x * x;
  if (n == 3) return x * x * x;
  if (n == 0.5) return sqrt(x);
  if (n == -0.5) return rsqrt(x);
  if (n == -1) return 1 / x;
  if (n == -2) return 1 / (x * x);
  return pow(op, x, scalar_like(x, exponent.integral() ? Term(exponent.integer) : Term(n)));
});

POINTWISE("copysign.Tensor", Float, [](Value size, Value like) {
  return select(sign_bit(like), -abs(real_float(size)), abs(size));
});

POINTWISE("hypot", Widened, [](Value a, Value b) {
  const Value larger = maximum(abs(real_float(a)), abs(b));
  const Value ratio = minimum(abs(a), abs(b)) / larger;
  const Value length = select(eq(larger, 0), 0, larger * sqrt(1 + ratio * ratio));
  return select(eq(abs(a), kInfinity) | eq(abs(b), kInfinity), kInfinity, length);
});

POINTWISE("heaviside", Exact, [](Value x, Value at_zero) {
  return select(eq(x, 0), at_zero, convert(x > 0, x.dtype()));
});
POINTWISE("nextafter", Exact, [](Value x, Value towards) {
  const Dims dims = broadcast_shapes(x.dims(), towards.dims());
  return chlo("chlo.next_after", {broadcast_to(x, dims), broadcast_to(towards, dims)});
});

POINTWISE("logaddexp", Widened, [](Value a, Value b) { return log_add_exp(a, b); });
POINTWISE("logaddexp2", Widened, [](Value a, Value b) {
  return maximum(real_float(a), b) +
         log1p(power(2, -abs(select(eq(a, b), 0, a - b)))) * std::numbers::log2e;
});

Value gcd(Value a, Value b) {
  accept_only(is_integer(a.dtype()), "not implemented for ", a.dtype());
  const Dims dims = broadcast_shapes(a.dims(), b.dims());
  return abs(while_loop(
      {broadcast_to(a, dims), broadcast_to(b, dims)},
      [](const Values& s) { return any(s[1], range(s[1].rank())); },
      [](const Values& s) {
        const Value done = eq(s[1], 0);
        return Values{select(done, s[0], s[1]), select(done, 0, remainder(s[0], s[1]))};
      })[0]);
}
POINTWISE("gcd", Exact, gcd);
POINTWISE("lcm", Exact, [](Value a, Value b) { return abs(a / maximum(gcd(a, b), 1) * b); });

POINTWISE("maximum", Exact, [](Value a, Value b) { return maximum(a, b); });
POINTWISE("minimum", Exact, [](Value a, Value b) { return minimum(a, b); });
POINTWISE("clamp_min clamp_min.Tensor", Exact, [](Value x, Value low) { return maximum(x, low); });
POINTWISE("clamp_max clamp_max.Tensor", Exact,
          [](Value x, Value high) { return minimum(x, high); });
POINTWISE("fmax", Exact, [](Value a, Value b) { return select(is_nan(b) | (a > b), a, b); });
POINTWISE("fmin", Exact, [](Value a, Value b) { return select(is_nan(b) | (a < b), a, b); });

POINTWISE("clamp clamp.Tensor", Exact,
          [](Value x, std::optional<Value> low, std::optional<Value> high) {
            if (low) x = maximum(x, *low);
            return high ? minimum(x, *high) : x;
          });

Value from_parts(Op& op, Value re, Value im) {
  const auto& types = op.operation().operands;
  require(types.size() == 2 && types[0].dtype == types[1].dtype, "expected parts of one dtype");
  return complex(re, im);
}
POINTWISE("complex", Exact, from_parts);
POINTWISE("polar", Exact, [](Op& op, Value size, Value angle) {
  return from_parts(op, size * cos(angle), size * sin(angle));
});

}  // namespace
}  // namespace torch_tpu::ops
