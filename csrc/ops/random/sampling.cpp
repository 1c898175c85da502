// Random ops that need a loop: draws by rejection, or by a search of the distribution function.
#include <limits>

#include "ops/math/gamma.h"
#include "ops/random/draws.h"

namespace torch_tpu::ops {
namespace {

// Two independent uniform numbers in (0, 1) give a candidate, and whether it is accepted.
using Attempt = std::function<Values(Value, Value)>;

// Tries until each element that is `wanted` has accepted. A try fails at most a third of the time,
// so only parameters that are NaN reach the bound.
Value by_rejection(const Random& key, Value wanted, DType dtype, const Attempt& attempt) {
  constexpr int kMostTries = 64;
  Builder& builder = wanted.builder();
  return while_loop(
      {full(builder, {dtype, wanted.dims()}, kNan), wanted, constant(builder, DType::I32, 0)},
      [](const Values& s) { return any(s[1], range(s[1].rank())) & (s[2] < kMostTries); },
      [&](const Values& s) {
        const Dims dims = concat({2}, wanted.dims());
        const Value both = open_uniform(random_words(subkey(key, s[2]), dims), dtype);
        const auto half = [&](int64_t i) {
          return reshape(slice_in_dim(both, 0, i, i + 1), wanted.dims());
        };
        const Value first = half(0);
        const Values tried = attempt(first, half(1));
        return Values{select(s[1], tried[0], s[0]), s[1] & ~tried[1], s[2] + 1};
      })[0];
}

// Below this mean a count is found by inversion, and above it by transformed rejection.
constexpr double kSmallMean = 10;

// The count at a uniform quantile, from the chance of 0 and the ratio of each chance to the last.
Value by_inversion(const Random& key, Value none, const std::function<Value(Value)>& ratio) {
  const Value quantile = uniform(key, none.type());
  return for_loop(48, {full_like(none, 0), none, none}, [&](Value i, const Values& s) {
    const Value chance = s[1] * ratio(convert(i + 1, none.dtype()));
    // Rounding can leave the total just short of 1, which must not run on to the last count.
    const Value further = (quantile >= s[2]) & (s[2] + chance > s[2]);
    return Values{s[0] + convert(further, none.dtype()), chance, s[2] + chance};
  })[0];
}

Value log_poisson(Value k, Value mean) { return log_gamma_weight(k + 1, mean) - log(mean); }

// Hormann's PTRS (1993).
Value poisson(Op& op, Random key, Value input) {
  const Value mean = widen(real_float(input));
  op.check(mean >= 0, Error::Kind::Runtime, "invalid Poisson rate, expected a non-negative one");
  const Value b = 0.931 + 2.53 * sqrt(mean);
  const Value a = 0.02483 * b - 0.059;
  const Value many = by_rejection(key, mean >= kSmallMean, mean.dtype(), [&](Value u, Value v) {
    const Value edge = 0.5 - abs(u - 0.5);
    const Value k = floor((2 * a / edge + b) * (u - 0.5) + mean + 0.43);
    const Value height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b);
    return Values{k, (k >= 0) & (log(height) <= log_poisson(k, mean))};
  });
  const Value few = by_inversion(key, exp(-mean), [&](Value k) { return mean / k; });
  return convert(select(mean < kSmallMean, few, many), input.dtype());
}
LOWER("poisson", poisson);

// Hormann's BTRS (1993), for the rarer of the two outcomes.
Value binomial(Random key, Value count, Value chance) {
  require(real_float(count).dtype() == chance.dtype(), "expected one dtype");
  const Dims dims = broadcast_shapes(count.dims(), chance.dims());
  const Value n = maximum(broadcast_to(widen(count), dims), 0);
  const Value given = clamp(0, broadcast_to(widen(chance), dims), 1);
  const Value p = minimum(given, 1 - given);
  const Value spread = sqrt(n * p * (1 - p));
  const Value b = 1.15 + 2.53 * spread;
  const Value a = 0.0248 * b + 0.01 * p - 0.0873;
  const auto log_weight = [&](Value k) {
    return log_poisson(k, n * p) + log_poisson(n - k, n * (1 - p));
  };
  const Value peak = log_weight(floor((n + 1) * p));
  const Value many = by_rejection(key, n * p >= kSmallMean, n.dtype(), [&](Value u, Value v) {
    const Value edge = 0.5 - abs(u - 0.5);
    const Value k = floor((2 * a / edge + b) * (u - 0.5) + n * p + 0.5);
    const Value height = v * (2.83 + 5.1 / b) * spread / (a / (edge * edge) + b);
    return Values{k, (k >= 0) & (k <= n) & (log(height) <= log_weight(k) - peak)};
  });
  const Value few = by_inversion(key, exp(n * log1p(-p)),
                                 [&](Value k) { return maximum(n - k + 1, 0) / k * p / (1 - p); });
  const Value rare = select(n * p < kSmallMean, few, many);
  return convert(select(given > 0.5, n - rare, rare), count.dtype());
}
LOWER("binomial", binomial);

// The logarithm of a draw, which a small shape would underflow. Marsaglia and Tsang (2000).
Value log_gamma_draw(const Random& key, Value shape) {
  const Value d = select(shape < 1, shape + 1, shape) - (1.0 / 3);
  const Value drawn = by_rejection(key, shape >= 0, shape.dtype(), [&](Value u, Value v) {
    const Value z = sqrt(scalar_like(u, 2)) * chlo("chlo.erf_inv", {2 * u - 1});
    const Value t = z * rsqrt(9 * d);
    const Value growth = t * (3 + t * (3 + t));  // (1 + t)^3 - 1
    return Values{log(d) + 3 * log1p(t),
                  (t > -1) & (log(v) < z * z / 2 + d * (3 * log1p(t) - growth))};
  });
  const Value boost = log(open_uniform(random_words(key, shape.dims()), shape.dtype())) / shape;
  return select(shape < 1, drawn + boost, drawn);
}

double smallest_normal(const Op& op, DType dtype) {
  dtype = op.target().range_of(dtype);
  if (dtype == DType::F16) return 0x1p-14;
  return dtype == DType::F64 ? std::numeric_limits<double>::min()
                             : std::numeric_limits<float>::min();
}

LOWER("_standard_gamma", [](Op& op, Random key, Value shape) {
  const Value drawn = exp(log_gamma_draw(key, widen(real_float(shape))));
  return convert(maximum(drawn, smallest_normal(op, shape.dtype())), shape.dtype());
});

LOWER("_sample_dirichlet", [](Op& op, Random key, Value shapes) {
  const Value logs = log_gamma_draw(key, widen(real_float(shapes)));
  const Dims axes = wrap_dims(Dims{-1}, logs.rank());
  const Value weights = exp(logs - unreduce(reduce_max(logs, axes), logs, axes));
  const double below_one = 1 - (1 / static_cast<double>(1LL << significand_bits(shapes.dtype())));
  return convert(clamp(smallest_normal(op, shapes.dtype()),
                       weights / unreduce(reduce_sum(weights, axes), logs, axes), below_one),
                 shapes.dtype());
});

}  // namespace
}  // namespace torch_tpu::ops
