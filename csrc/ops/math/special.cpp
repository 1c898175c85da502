// Special functions, from their series, integrals and recurrences.
#include <cmath>
#include <numbers>

#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::pi;
using std::numbers::sqrt2;

POINTWISE("lgamma", Float, [](Value x) { return chlo("chlo.lgamma", {x}); });
Value digamma(Value x) { return select(eq(x, 0), -1 / x, chlo("chlo.digamma", {x})); }
POINTWISE("digamma", Float, digamma);

POINTWISE("sinc", Float, [](Value x) { return select(eq(x, 0), 1, sin(pi * x) / (pi * x)); });
POINTWISE("special_entr", Float, [](Value x) {
  return select(real_float(x) < 0, -kInfinity, select(eq(x, 0), 0, -x * log(x)));
});
POINTWISE("special_xlog1py", Float, [](Value x, Value y) {
  return select(eq(real_float(x), 0) & ~is_nan(y), 0, x * log1p(y));
});

POINTWISE("logit", Float, [](Value x, std::optional<double> margin) {
  if (margin && *margin >= 0)
    x = select(x < *margin, *margin, select(x > 1 - *margin, 1 - *margin, x));
  return log(real_float(x) / (1 - x));
});
POINTWISE("logit_backward", Widened, [](Value grad, Value x, std::optional<double> margin) {
  const double edge = margin.value_or(-1);
  const Value outside = edge < 0 ? (x < 0) | (x > 1) : (x < edge) | (x > 1 - edge);
  return select(outside, edge < 0 ? kNan : 0, grad / (x * (1 - x)));
});

// exp(x^2) erfc(x). Before erfc underflows, Laplace's continued fraction takes over.
Value erfcx(Value x) {
  Value fraction = x;
  for (int k = 20; k > 0; --k) fraction = x + (k / 2.0) / fraction;
  return select(x >= 5, inv_sqrtpi / fraction, exp(x * x) * chlo("chlo.erfc", {x}));
}
POINTWISE("special_erfcx", Float, erfcx);

Value log_ndtr(Value x) {
  const Value t = x / sqrt2;
  return select(x < -1, log(erfcx(-t) / 2) - t * t, log1p(chlo("chlo.erfc", {t}) / -2));
}
POINTWISE("special_log_ndtr", Float, log_ndtr);

// 2p - 1 loses the tails, so there Newton's method solves log_ndtr(y) = log(p).
POINTWISE("special_ndtri", Float, [](Value p) {
  const Value tail = minimum(p, 1 - p);
  const Value y = for_loop(8, {-sqrt(-2 * log(tail))}, [&](Value, const Values& s) {
    return Values{s[0] -
                  (log_ndtr(s[0]) - log(tail)) * erfcx(s[0] / -sqrt2) / (sqrt2 * inv_sqrtpi)};
  })[0];
  const Value far = select(eq(tail, 0), -kInfinity, y);
  return select(tail > 0.1, sqrt2 * chlo("chlo.erf_inv", {2 * p - 1}), select(p > 0.5, -far, far));
});

// Hurwitz's zeta function: terms one by one until the base is large, and then Euler-Maclaurin.
Value zeta(Value s, Value q) {
  constexpr double kLarge = 16;
  const Value pole = (real_float(q) <= 0) & eq(q, floor(q));
  const Value undefined = (s < 1) | ((q <= 0) & ~pole & ne(s, floor(s)));
  const Value start = select(pole | undefined, kLarge, q);
  const Values head = while_loop(
      {full_like(start, 0), start},
      [](const Values& v) { return any(v[1] < kLarge, range(v[1].rank())); },
      [&](const Values& v) {
        const Value more = v[1] < kLarge;
        return Values{select(more, v[0] + power(v[1], -s), v[0]), select(more, v[1] + 1, v[1])};
      });
  const Value base = head[1];
  const Value last = power(base, -s);
  Value sum = head[0] + power(base, 1 - s) / (s - 1) + last / 2;
  Value term = select(eq(last, 0), 0, last * s / base);
  double order = 1;
  // (2k)! over the Bernoulli number B(2k)
  for (double divisor : {12.0, -720.0, 30240.0, -1209600.0, 47900160.0, -1307674368000.0 / 691}) {
    sum = sum + term / divisor;
    term = select(eq(term, 0), 0, term * (s + order) / base * (s + (order + 1)) / base);
    order += 2;
  }
  return select(eq(s, 1) | (pole & ~(s < 1)), kInfinity, select(undefined, kNan, sum));
}
POINTWISE("special_zeta", Float, zeta);

POINTWISE("polygamma", Float, [](int64_t n, Value x) {
  if (n == 0) return digamma(x);
  return zeta(scalar_like(x, n + 1), x) * (std::tgamma(n + 1) * (n % 2 == 0 ? -1 : 1));
});

}  // namespace
}  // namespace torch_tpu::ops
