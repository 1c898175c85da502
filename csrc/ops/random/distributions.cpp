// Random ops whose draws are a formula of uniform numbers.
#include <cmath>
#include <numbers>
#include <utility>

#include "ops/random/draws.h"

namespace torch_tpu::ops {
namespace {

void require_number(Op& op, Operand operand, bool (*holds)(double), std::string_view message) {
  op.guard([=, index = operand.index()](std::span<const Number> numbers) {
    require(holds(numbers[index].real), message, numbers[index].real);
  });
}

LOWER("uniform_", [](Op& op, Random key, const Type& self, Operand from, Operand to) {
  op.guard([low = from.index(), high = to.index()](std::span<const Number> numbers) {
    require(numbers[low].real <= numbers[high].real,
            "uniform_ expects to return a [from, to) range, but found from=", numbers[low].real,
            " > to=", numbers[high].real);
  });
  const DType dtype = real_type(self.dtype);
  const auto part = [&](const Random& own) {
    const Value unit = fractions(random_words(own, self.dims), significand_bits(dtype));
    const Value low = from.to(unit.dtype());
    const Value drawn = convert(low + unit * (to.to(unit.dtype()) - low), dtype);
    return select(drawn < to.to(dtype), drawn, from.to(dtype));  // rounding can reach `to`
  };
  const Value re = part(key);
  if (!is_complex(self.dtype)) return re;
  return complex(re, part(subkey(key, constant(op.builder(), DType::I32, 0))));
});

LOWER("normal_", [](Op& op, Random key, const Type& self, Operand centre, Operand deviation) {
  require_number(
      op, deviation, [](double x) { return x >= 0; }, "normal expects std >= 0.0, but found std ");
  const DType dtype = widened(real_type(self.dtype));
  const auto part = [&](const RandomBits& words, double share) {
    return centre.to(dtype) +
           deviation.to(dtype) * share * standard_normal(words, real_type(self.dtype));
  };
  if (!is_complex(self.dtype)) return convert(part(random_words(key, self.dims), 1), self.dtype);
  const Random other = subkey(key, constant(op.builder(), DType::I32, 0));
  constexpr double kHalfOfVariance = std::numbers::sqrt2 / 2;
  const Value re = part(random_words(key, self.dims), kHalfOfVariance);
  return complex(re, part(random_words(other, self.dims), kHalfOfVariance));
});

LOWER("exponential_", [](Op& op, Random key, const Type& self, Operand rate) {
  require_number(
      op, rate, [](double x) { return x > 0; },
      "exponential_ expects lambda > 0.0, but found lambda=");
  const Value unit = open_uniform(random_words(key, self.dims), self.dtype);
  return convert(-log(unit) / rate.to(unit.dtype()), self.dtype);
});

Value normal_around(Op& op, Random key, Operand centre, Operand deviation) {
  const DType dtype = op.operation().common;
  const Dims dims = broadcast_shapes(centre.to(dtype).dims(), deviation.to(dtype).dims());
  if (deviation.is_number()) {
    require_number(
        op, deviation, [](double x) { return x >= 0; },
        "normal expects std >= 0.0, but found std ");
  } else {
    op.check(deviation.tensor() >= 0, Error::Kind::Runtime,
             "normal expects all elements of std >= 0.0");
  }
  const Value z = standard_normal(random_words(key, dims), dtype);
  return convert(centre.to(z.dtype()) + deviation.to(z.dtype()) * z, dtype);
}
LOWER("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor", normal_around);

LOWER("log_normal_", [](Op& op, Random key, const Type& self, Operand centre, Operand deviation) {
  require_number(
      op, deviation, [](double x) { return x > 0; },
      "log_normal_ expects std > 0.0, but found std=");
  const Value z = standard_normal(random_words(key, self.dims), self.dtype);
  return convert(exp(centre.to(z.dtype()) + deviation.to(z.dtype()) * z), self.dtype);
});

LOWER("cauchy_", [](Op& op, Random key, const Type& self, Operand median, Operand scale) {
  require_number(
      op, scale, [](double x) { return x > 0; }, "cauchy_ expects sigma > 0.0, but found sigma=");
  const Value slope =
      tan(std::numbers::pi * (open_uniform(random_words(key, self.dims), self.dtype) - 0.5));
  return convert(median.to(slope.dtype()) + scale.to(slope.dtype()) * slope, self.dtype);
});

LOWER("geometric_", [](Op& op, Random key, const Type& self, Operand probability) {
  accept_only(is_float(self.dtype) || is_integer(self.dtype), "not implemented for ", self.dtype);
  require_number(
      op, probability, [](double x) { return x > 0 && x < 1; },
      "geometric_ expects p to be in (0, 1), but got p=");
  const Value unit = open_uniform(random_words(key, self.dims), DType::F32);
  return convert(ceil(log(unit) / log1p(-probability.to(DType::F32))), self.dtype);
});

LOWER("rrelu_with_noise",
      [](Op& op, Random key, Value input, Value /*noise*/, double low, double high, bool training) {
        require(low <= high, "Lower bound should be less than or equal to the upper bound");
        const Value x = widen(real_float(input));
        const Value slope =
            training ? low + (high - low) * uniform(key, x.type()) : full_like(x, (low + high) / 2);
        const Value noise = select(x <= 0, slope, 1);
        if (training) op.update(3, noise);
        return convert(x * noise, input.dtype());
      });

Value bernoulli(Op& op, Random key, const Type& self, Operand probability) {
  accept_only(!is_complex(self.dtype), "not implemented for ", self.dtype);
  const Value p = broadcast_to(probability.to(DType::F32), self.dims);
  if (probability.is_number()) {
    require_number(
        op, probability, [](double x) { return x >= 0 && x <= 1; },
        "bernoulli_ expects p to be in [0, 1], but got p=");
  } else {
    accept_floats(probability.tensor().dtype());
    op.check((p >= 0) & (p <= 1), Error::Kind::Runtime, "Expected p_in >= 0 && p_in <= 1");
  }
  return convert(uniform(key, p.type()) < p, self.dtype);
}
LOWER("bernoulli_.float bernoulli_.Tensor", bernoulli);
LOWER("bernoulli", [](Op& op, Random key, Operand probability) {
  accept_only(!probability.is_number(), "expected a tensor");
  return bernoulli(op, key, probability.tensor().type(), probability);
});

// Integers from `from`, in a range of `span` values; a span of 0 is all 2^64.
Value integers(const Random& key, const Type& self, int64_t from, uint64_t span) {
  accept_only(!is_complex(self.dtype), "not implemented for ", self.dtype);
  const RandomBits words = random_words(key, self.dims);
  if (span != 0 && span <= 1 << 16) {
    // The remainder of all 64 bits, without 64-bit arithmetic.
    const Value folded =
        remainder(words[0], span) * ((uint64_t{1} << 32) % span) + remainder(words[1], span);
    const DType sum = std::abs(from) < 1 << 30 ? DType::I32 : DType::I64;
    return convert(convert(remainder(folded, span), sum) + from, self.dtype);
  }
  const Value bits = span == 0 ? wide_bits(words) : remainder(wide_bits(words), span);
  return convert(bitcast_convert(bits, DType::I64) + from, self.dtype);
}

// One more than the largest value of `dtype` below which it holds every integer.
uint64_t integer_limit(DType dtype) {
  if (dtype == DType::Bool) return 2;
  if (is_inexact(dtype)) return (uint64_t{1} << significand_bits(dtype)) + 1;
  return uint64_t{1} << std::min<int64_t>((8 * byte_size(dtype)) - (is_signed(dtype) ? 1 : 0), 63);
}

Value random_between(Random key, const Type& self, int64_t from, std::optional<int64_t> to) {
  const uint64_t limit = integer_limit(self.dtype);
  const uint64_t end = to ? static_cast<uint64_t>(*to) : limit;
  const bool has_negatives = is_signed(self.dtype) || is_float(self.dtype);
  accept_only((!to || from < *to) && (to.value_or(0) <= 0 || end <= limit) &&
                  (from >= 0 ? std::cmp_less(from, limit)
                             : has_negatives && -static_cast<uint64_t>(from) <= limit),
              "the range does not fit the dtype");
  return integers(key, self, from, end - static_cast<uint64_t>(from));
}
LOWER("random_.from", random_between);
LOWER("random_.to",
      [](Random key, const Type& self, int64_t to) { return random_between(key, self, 0, to); });
LOWER("random_", [](Random key, const Type& self) { return random_between(key, self, 0, {}); });

LOWER("torch_tpu::randperm_", [](Random key, const Type& self) {
  accept_only(static_cast<uint64_t>(self.numel()) <= integer_limit(self.dtype), "n is too large");
  const RandomBits words = random_words(key, self.dims);
  const Values shuffled =
      sort({words[0], words[1], iota_like(words[0], 0)}, 0, [](const Values& a, const Values& b) {
        return (a[0] < b[0]) | (eq(a[0], b[0]) & (a[1] < b[1]));
      });
  return convert(shuffled[2], self.dtype);
});

Values dropout(Op& op, Random key, Value input, Operand probability, std::optional<bool> train) {
  accept_floats(input.dtype());
  if (!train.value_or(true)) return {input, full(op.builder(), {DType::Bool, input.dims()}, true)};
  const Value x = widen(input);
  const Value p = probability.to(x.dtype());
  const Value kept = uniform(key, x.type()) >= p;
  const Value scale = select(p < 1, 1 / (1 - p), 0);
  return {convert(x * convert(kept, x.dtype()) * scale, input.dtype()), kept};
}
LOWER("native_dropout", dropout, Strides::LikeFirst);

POINTWISE("native_dropout_backward", Float,
          [](Value grad, Value kept, Value scale) { return grad * kept * scale; });

}  // namespace
}  // namespace torch_tpu::ops
