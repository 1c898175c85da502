// Bessel and Airy functions, from their series and integrals.
#include <cmath>
#include <numbers>

#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

using std::numbers::egamma;
using std::numbers::pi;

// The sum of `terms` terms from 1, where term k is term k - 1 times `ratio(k)`.
Value series(Value like, int terms, const std::function<Value(Value)>& ratio) {
  const Value one = full_like(like, 1);
  return for_loop(terms - 1, {one, one}, [&](Value i, const Values& s) {
    const Value term = s[1] * ratio(convert(i + 1, real_type(like.dtype())));
    return Values{s[0] + term, term};
  })[0];
}

// exp(-|x|) I(order, x), from the power series, or Hankel's expansion for a large x.
Value scaled_bessel_i(Value x, int order) {
  const Value size = abs(real_float(x));
  const Value small =
      series(x, 45, [&](Value k) { return size * size / (4 * k * (k + order)); }) * exp(-size);
  const Value large =
      series(x, 24,
             [&](Value k) { return ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size); }) *
      (rsqrt(size) / std::sqrt(2 * pi));
  return select(size <= 20, order == 0 ? small : small * x / 2,
                order == 0 ? large : large * sign(x));
}
POINTWISE("special_i0e", Float, [](Value x) { return scaled_bessel_i(x, 0); });
POINTWISE("special_i1e", Float, [](Value x) { return scaled_bessel_i(x, 1); });
POINTWISE("i0 special_modified_bessel_i0", Float,
          [](Value x) { return scaled_bessel_i(x, 0) * exp(abs(x)); });
POINTWISE("special_i1 special_modified_bessel_i1", Float,
          [](Value x) { return scaled_bessel_i(x, 1) * exp(abs(x)); });

// The midpoint rule over [0, length], which converges geometrically for the integrands below.
Value integral(Value length, int points, const std::function<Value(Value)>& f) {
  const Value step = length / points;
  return step * for_loop(points, {full_like(length, 0)}, [&](Value i, const Values& s) {
           return Values{s[0] + f((convert(i, length.dtype()) + 0.5) * step)};
         })[0];
}

// exp(x) K(order, x): the integral of exp(x - x cosh t) cosh(order t), up to where that vanishes.
Value scaled_bessel_k(Value x, int order) {
  const Value whole = integral(2 * chlo("chlo.asinh", {sqrt(22 / x)}), 96, [&](Value t) {
    const Value half = chlo("chlo.sinh", {t / 2});
    const Value rise = 2 * half * half;
    return exp(-x * rise) * (order == 0 ? full_like(x, 1) : rise + 1);
  });
  const Value tiny = (order == 0 ? -log(x / 2) - egamma : 1 / abs(x)) * (1 + x);
  return select(eq(x, kInfinity), 0, select((x >= 0) & (x < 1e-9), tiny, whole));
}
POINTWISE("special_scaled_modified_bessel_k0", Float,
          [](Value x) { return scaled_bessel_k(x, 0); });
POINTWISE("special_scaled_modified_bessel_k1", Float,
          [](Value x) { return scaled_bessel_k(x, 1); });
POINTWISE("special_modified_bessel_k0", Float,
          [](Value x) { return scaled_bessel_k(x, 0) * exp(-x); });
POINTWISE("special_modified_bessel_k1", Float,
          [](Value x) { return scaled_bessel_k(x, 1) * exp(-x); });

POINTWISE("special_spherical_bessel_j0", Float, [](Value x) {
  return select(eq(abs(real_float(x)), kInfinity), 0, select(eq(x, 0), 1, sin(x) / x));
});

// J and Y near 0, where their power series do not cancel.
Values cylinder_series(Value x, int order) {
  const Value first = order == 0 ? full_like(x, 1) : x / 2;
  // The second sum weights term k with the harmonic numbers of k and k + order.
  const Values sums = for_loop(14, {first, first * order, first, scalar_like(x, order)},
                               [&](Value i, const Values& s) {
                                 const Value k = convert(i + 1, x.dtype());
                                 const Value term = s[2] * x * x / (-4 * k * (k + order));
                                 const Value harmonic = s[3] + 1 / k + 1 / (k + order);
                                 return Values{s[0] + term, s[1] + harmonic * term, term, harmonic};
                               });
  const Value regular = (2 * (log(x / 2) + egamma) * sums[0] - sums[1]) / pi;
  return {sums[0], select(eq(x, 0), -kInfinity, order == 0 ? regular : regular - 2 / (pi * x))};
}

// J and Y as the parts of Hankel's function, whose amplitude is the integral over s of
// exp(-s^2) s^(2 order) (1 + i s^2 / 2x)^(order - 1/2).
Values cylinder_integral(Value x, int order) {
  const auto amplitude = [&](bool imaginary) {
    return integral(full_like(x, 6.6), 33, [&](Value s) {
      const Value w = s * s / (2 * x);
      const Value size = sqrt(1 + w * w);
      const Value re = sqrt((size + 1) / 2);
      const Value root = imaginary ? w / (2 * re) : re;
      return exp(-s * s) * (order == 0 ? (imaginary ? -root : root) / size : 2 * s * s * root);
    });
  };
  const Value scale = 2 / (pi * sqrt(x));
  const Value p = amplitude(false) * scale;
  const Value q = amplitude(true) * scale;
  // Of the phase x - pi / 4 - order pi / 2, times the root of 2.
  const Value cosine = order == 0 ? sin(x) + cos(x) : sin(x) - cos(x);
  const Value sine = order == 0 ? sin(x) - cos(x) : -sin(x) - cos(x);
  return {p * cosine - q * sine, p * sine + q * cosine};
}

template <int kOrder, bool kSecondKind>
Value cylinder(Value x) {
  const Value size = abs(real_float(x));
  const Value y = select(size < 2, cylinder_series(size, kOrder)[kSecondKind],
                         cylinder_integral(size, kOrder)[kSecondKind]);
  if (kSecondKind) return select(x < 0, kNan, y);
  return kOrder == 0 ? y : select(x < 0, -y, y);
}
POINTWISE("special_bessel_j0", Float, cylinder<0, false>);
POINTWISE("special_bessel_j1", Float, cylinder<1, false>);
POINTWISE("special_bessel_y0", Float, cylinder<0, true>);
POINTWISE("special_bessel_y1", Float, cylinder<1, true>);

// Near 0, Maclaurin's series. Elsewhere Airy's integral, along the path of steepest descent.
POINTWISE("special_airy_ai", Float, [](Value x) {
  const Value z = abs(real_float(x));
  const auto cubes = [&](int shift) {
    return series(x, 14, [&](Value k) { return x * x * x / (3 * k * (3 * k + shift)); });
  };
  const Value near = cubes(-1) / (std::cbrt(9.0) * std::tgamma(2.0 / 3)) -
                     x * cubes(1) / (std::cbrt(3.0) * std::tgamma(1.0 / 3));
  const Value zeta = z * sqrt(z) * (2.0 / 3);
  const Value root = sqrt(sqrt(z));
  const Value far = integral(full_like(x, 7), 64, [&](Value s) {
    const Value angle = pi / 3 - s * s / 2;
    const Value waves = 2 * (cos(angle) * cos(zeta) + sin(angle) * sin(zeta)) *
                        exp(s * s * (-std::numbers::sqrt3 / 2));
    return select(x > 0, exp(-s * s) * exp(-zeta), waves) * cos(s * s * s / (3 * z / root));
  });
  return select(eq(z, kInfinity), kNan, select(z <= 2, near, far / (pi * root)));
});

}  // namespace
}  // namespace torch_tpu::ops
