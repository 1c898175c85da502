// Orthogonal polynomials, by their three-term recurrences.
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

// Gives degree k + 1 from k, and the polynomials of degrees k and k - 1.
using Recurrence = std::function<Value(Value, Value, Value)>;

// As the CPU converts it: towards zero, and negative if it is no 64-bit integer.
Value degree_of(Value n) {
  return select((real_float(n) > -1) & (n < 0x1p63), floor(maximum(n, 0)), -1);
}

// The polynomial of degree `n`, from 1 and `linear`. An element leaves the loop once it is NaN,
// which soon follows an overflow.
Value recur(Value n, Value linear, const Recurrence& next) {
  const Dims dims = broadcast_shapes(n.dims(), linear.dims());
  const Value degree = convert(minimum(n, 0x1p30), DType::I32);
  const auto running = [&](const Values& s) { return (s[2] < degree) & ~is_nan(s[0]); };
  const Value last = while_loop(
      {broadcast_to(linear, dims), full(n.builder(), {n.dtype(), dims}, 1),
       constant(n.builder(), DType::I32, 1)},
      [&](const Values& s) { return any(running(s), range(std::ssize(dims))); },
      [&](const Values& s) {
        return Values{select(running(s), next(convert(s[2], n.dtype()), s[0], s[1]), s[0]), s[0],
                      s[2] + 1};
      })[0];
  return select(n < 0, 0, select(eq(n, 0), 1, last));
}

// (-1)^n where x is negative, and otherwise 1.
Value alternating(Value x, Value n) {
  return select((x < 0) & eq(n - 2 * floor(n * 0.5), 1), scalar_like(x, -1), 1);
}

enum class Kind : uint8_t { T, U, V, W };

// The polynomial at cos(angle).
Value chebyshev_wave(Kind kind, Value n, Value angle) {
  if (kind == Kind::T) return cos(n * angle);
  if (kind == Kind::U) return sin((n + 1) * angle) / sin(angle);
  return kind == Kind::V ? cos((n + 0.5) * angle) / cos(angle / 2)
                         : sin((n + 0.5) * angle) / sin(angle / 2);
}

template <Kind kKind, bool kShifted>
Value chebyshev(Value point, Value given) {
  const Value x = kShifted ? point + point - 1 : point;
  const Value n = degree_of(given);
  Value linear = x;
  Value end = full_like(n, 1);  // the size at 1 or -1
  if (kKind == Kind::U) {
    linear = x + x;
    end = n + 1;
  } else if (kKind != Kind::T) {
    linear = x + x + (kKind == Kind::V ? -1 : 1);
    end = select(kKind == Kind::V ? x < 0 : x > 0, n + n + 1, 1);
  }
  const Value closed = select(eq(abs(x), 1), alternating(x, n) * end,
                              chebyshev_wave(kKind, n, chlo("chlo.acos", {x})));
  const Value has_closed_form = (eq(abs(x), 1) & (n >= 0)) | ((abs(x) < 1) & (n > 8));
  return select(has_closed_form, closed,
                recur(select(has_closed_form, 0, n), linear,
                      [&](Value, Value last, Value before) { return (x + x) * last - before; }));
}
POINTWISE("special_chebyshev_polynomial_t", Float, chebyshev<Kind::T, false>);
POINTWISE("special_chebyshev_polynomial_u", Float, chebyshev<Kind::U, false>);
POINTWISE("special_chebyshev_polynomial_v", Float, chebyshev<Kind::V, false>);
POINTWISE("special_chebyshev_polynomial_w", Float, chebyshev<Kind::W, false>);
POINTWISE("special_shifted_chebyshev_polynomial_t", Float, chebyshev<Kind::T, true>);
POINTWISE("special_shifted_chebyshev_polynomial_u", Float, chebyshev<Kind::U, true>);
POINTWISE("special_shifted_chebyshev_polynomial_v", Float, chebyshev<Kind::V, true>);
POINTWISE("special_shifted_chebyshev_polynomial_w", Float, chebyshev<Kind::W, true>);

template <int kScale>
Value hermite(Value x, Value given) {
  const Value n = degree_of(given);
  const Value too_high = n > (x.dtype() == DType::F64 ? 512 : 128);  // as on the CPU
  const Value y = recur(select(too_high, 0, n), kScale * x, [&](Value k, Value last, Value before) {
    return kScale * x * last - kScale * k * before;
  });
  return select(too_high, kNan, y);
}
POINTWISE("special_hermite_polynomial_h", Float, hermite<2>);
POINTWISE("special_hermite_polynomial_he", Float, hermite<1>);

POINTWISE("special_laguerre_polynomial_l", Float, [](Value x, Value given) {
  const Value n = degree_of(given);
  return recur(select(eq(x, 0), minimum(n, 0), n), 1 - x, [&](Value k, Value last, Value before) {
    return ((k + k + (1 - x)) * last - k * before) / (k + 1);
  });
});

POINTWISE("special_legendre_polynomial_p", Float, [](Value x, Value given) {
  const Value n = degree_of(given);
  const Value at_end = eq(abs(x), 1) & (n >= 0);
  return select(at_end, alternating(x, n),
                recur(select(at_end, 0, n), x, [&](Value k, Value last, Value before) {
                  return ((k + k + 1) * x * last - k * before) / (k + 1);
                }));
});

}  // namespace
}  // namespace torch_tpu::ops
