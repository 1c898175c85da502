// The incomplete gamma function, and the implicit gradients of gamma and Dirichlet draws.
#include "ops/math/gamma.h"

#include <cmath>
#include <numbers>

namespace torch_tpu::ops {
namespace {

using std::numbers::pi;

// Above this shape the series would take too many terms, and an asymptotic form is accurate.
constexpr double kLargeShape = 1e4;

Value psi(Value x) { return chlo("chlo.digamma", {x}); }

// m - log(1 + m), where m = x / a - 1.
Value excess(Value a, Value x) {
  const Value m = (x - a) / a;
  const Value r = m / (2 + m);
  Value tail = full_like(r, 0);
  for (int k = 17; k >= 3; k -= 2) tail = (1.0 / k) + r * r * tail;
  return select(abs(m) < 0.25, r * m - 2 * r * r * r * tail, m - log(x / a));
}

// A value and its derivative with respect to a shape.
struct Dual {
  Value value, slope;
};

Dual operator*(const Dual& a, const Dual& b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope};
}
Dual operator/(const Dual& a, const Dual& b) {
  const Value quotient = a.value / b.value;
  return {quotient, (a.slope - quotient * b.slope) / b.value};
}
Dual operator+(const Dual& a, const Term& b) { return {a.value + b, a.slope}; }

// Evaluates a nested series or continued fraction from the inside: step(k, inner), down to k = 1.
// It converges in a number of terms that grows with the root of `shape`.
Dual nested(Value shape, const std::function<Dual(Value, const Dual&)>& step) {
  const Value largest = reduce(select(is_nan(shape), 0, minimum(shape, kLargeShape)), 0,
                               range(shape.rank()), maximum);
  const Value terms = convert(100 + 9 * sqrt(largest), DType::I32);
  const Values last =
      for_loop(terms, {full_like(shape, 1), full_like(shape, 0)}, [&](Value i, const Values& s) {
        const Dual outer = step(convert(terms - i, shape.dtype()), {s[0], s[1]});
        return Values{outer.value, outer.slope};
      });
  return {last[0], last[1]};
}

// With w = exp(log_gamma_weight(a, x)): P(a, x) = w series / a, and Q(a, x) = w / fraction.
struct IncompleteGamma {
  IncompleteGamma(Value a, Value x) : low(x < a + 1) {
    const Value one = full_like(a, 1);
    series = nested(a, [&](Value k, const Dual& inner) {
      return Dual{x, full_like(a, 0)} / Dual{a + k, one} * inner + 1;
    });
    fraction = nested(a, [&](Value k, const Dual& inner) {
      const Dual rest = Dual{k * (a - k), k * one} / inner;
      return Dual{x - a + (2 * k - 1) + rest.value, rest.slope - 1};
    });
  }

  Value low;  // where the series converges, and elsewhere the fraction does
  Dual series, fraction;
};

// P(a, x) or Q(a, x), by the first terms of Temme's uniform expansion (1979).
Value temme(Value a, Value x, bool upper) {
  const Value eta = sign(x - a) * sqrt(2 * excess(a, x));
  const Value near = clamp(-1, eta, 1);  // further out, the exponential is 0
  const Value first = (-1.0 / 3) + near * ((1.0 / 12) + near * ((-2.0 / 135) + near / 864));
  const Value rest =
      exp(-a * excess(a, x)) * rsqrt(2 * pi * a) * (first - ((1.0 / 540) + near / 288) / a);
  const double side = upper ? 1 : -1;
  return chlo("chlo.erfc", {side * eta * sqrt(a / 2)}) / 2 + side * rest;
}

// Q(a, x) for a small shape and x below about 1, where 1 - P would cancel.
constexpr double kSmallShape = 0.05;
Value small_upper(Value a, Value x) {
  Value log_factorial = full_like(a, 0);  // over -a
  for (int k = 12; k >= 2; --k) log_factorial = -a * (log_factorial + std::riemann_zeta(k) / k);
  const Value u = a * (log(x) + log_factorial + std::numbers::egamma);
  const Value sum = for_loop(20, {full_like(x, 0), full_like(x, 1)}, [&](Value i, const Values& s) {
    const Value n = convert(i + 1, x.dtype());
    const Value term = s[1] * -x / n;
    return Values{s[0] + term / (a + n), term};
  })[0];
  return -expm1(u) - exp(u) * a * sum;
}

template <bool kUpper>
Value incomplete_gamma(Value shape, Value point) {
  const Dims dims = broadcast_shapes(real_float(shape).dims(), point.dims());
  const Value a = broadcast_to(shape, dims);
  const Value x = broadcast_to(point, dims);
  const IncompleteGamma parts(a, x);
  const Value tail = exp(log_gamma_weight(a, x)) *
                     select(parts.low, parts.series.value / a, 1 / parts.fraction.value);
  Value y = select(a < kLargeShape, select(kUpper ? parts.low : ~parts.low, 1 - tail, tail),
                   temme(a, x, kUpper));
  if (kUpper) y = select(parts.low & (a < kSmallShape), small_upper(a, x), y);
  const Value none = eq(x, 0) | eq(a, kInfinity);
  const Value all = eq(a, 0) | eq(x, kInfinity);
  const Value undefined = (a < 0) | (x < 0) | (eq(a, x) & none & all) | (eq(a, 0) & is_nan(x));
  const Value limit = convert(select(eq(a, 0) | eq(x, 0), eq(a, 0), all) ^ kUpper, y.dtype());
  return select(undefined, kNan, select(none | all, limit, y));
}
POINTWISE("igamma", Widened, incomplete_gamma<false>);
POINTWISE("igammac", Widened, incomplete_gamma<true>);

// How a draw moves with its shape while its quantile stays: -(dP / da) / density.
POINTWISE("_standard_gamma_grad", Widened, [](Value a, Value x) {
  require(real_float(a).dims() == x.dims(), "the shapes and the draws differ in size");
  const IncompleteGamma parts(a, x);
  const auto& [series, fraction] = std::pair(parts.series, parts.fraction);
  const Value below = -x / a * ((log(x) - psi(a + 1)) * series.value + series.slope);
  const Value above = x / fraction.value * (log(x) - psi(a) - fraction.slope / fraction.value);
  const Value m = (x - a) / a;
  const Value large = select(eq(m, 0), 1, (1 + m) * log1p(m) / m) + 1 / (6 * a);
  return select(eq(x, 0), 0, select(a < kLargeShape, select(parts.low, below, above), large));
});

// The same for a beta draw, over 1 - x. The continued fraction of the incomplete beta function
// converges below the mean, so above it the two shapes change places.
POINTWISE("_dirichlet_grad", Widened, [](Value draw, Value own, Value total) {
  require(real_float(draw).dims() == own.dims() && own.dims() == total.dims(), "sizes differ");
  const Value swapped = draw > (own + 1) / (total + 2);
  const Value x = select(swapped, 1 - draw, draw);
  const Dual a{select(swapped, total - own, own), convert(~swapped, x.dtype())};
  const Dual b{select(swapped, own, total - own), convert(swapped, x.dtype())};
  const Dual sum{total, full_like(total, 1)};
  const Dual fraction = nested(total, [&](Value k, const Dual& inner) {
    const Dual even = Dual{k * x, full_like(x, 0)} * (b + -k) / ((a + (2 * k - 1)) * (a + 2 * k));
    const Dual odd = Dual{-x, full_like(x, 0)} * (a + (k - 1)) * (sum + (k - 1)) /
                     ((a + (2 * k - 2)) * (a + (2 * k - 1)));
    return odd / (even / inner + 1) + 1;
  });
  const Value slope =
      log(draw) - psi(select(swapped, own, own + 1)) + psi(total) - fraction.slope / fraction.value;
  return select(swapped, draw, -draw) * slope / (a.value * fraction.value);
});

}  // namespace

Value log_gamma_weight(Value a, Value x) {
  // Stirling's series for what lgamma has beyond its leading terms.
  const Value t = 1 / (a * a);
  const Value rest =
      ((1.0 / 12) - t * ((1.0 / 360) - t * ((1.0 / 1260) - t * ((1.0 / 1680) - t / 1188)))) / a;
  return select(a < 10, a * log(x) - x - chlo("chlo.lgamma", {a}),
                log(a / (2 * pi)) / 2 - a * excess(a, x) - rest);
}

}  // namespace torch_tpu::ops
