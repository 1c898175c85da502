#include "ops/random/draws.h"

#include <cmath>
#include <numbers>

namespace torch_tpu::ops {

RandomBits threefry(const Random& key, RandomBits x) {
  constexpr std::array kRotations{13, 15, 26, 6, 17, 29, 16, 24};
  const std::array keys{key.low, key.high, key.low ^ key.high ^ 0x1BD11BDA};
  x = {x[0] + keys[0], x[1] + keys[1]};
  for (size_t round = 0; round < 20; ++round) {
    const int bits = kRotations[round % 8];
    x[0] = x[0] + x[1];
    x[1] = (shift_left(x[1], bits) | shift_right_logical(x[1], 32 - bits)) ^ x[0];
    if (round % 4 == 3) {
      const size_t n = (round / 4) + 1;
      x = {x[0] + keys[n % 3], x[1] + (keys[(n + 1) % 3] + n)};
    }
  }
  return x;
}

// The counter is an element's position, with the last axes in the first word and those that do not
// fit there in the second.
RandomBits random_words(const Random& key, const Dims& dims) {
  Builder& builder = key.low.builder();
  const Type type{DType::U32, dims};
  RandomBits counter{full(builder, type, 0), full(builder, type, 0)};
  size_t word = 0;
  int64_t stride = 1;
  for (int64_t axis = type.rank() - 1; axis >= 0; --axis) {
    if (stride * dims[axis] > int64_t{1} << 32) {
      accept_only(word++ == 0 && dims[axis] <= int64_t{1} << 32, "too many random numbers");
      stride = 1;
    }
    counter[word] = counter[word] + iota(builder, type, axis) * stride;
    stride *= dims[axis];
  }
  return threefry(key, counter);
}

Value wide_bits(const RandomBits& words) {
  return shift_left(convert(words[0], DType::U64), 32) | convert(words[1], DType::U64);
}

int significand_bits(DType dtype) {
  accept_only(is_float(dtype) && byte_size(dtype) > 1, "not implemented for ", dtype);
  if (dtype == DType::BF16) return 8;
  if (dtype == DType::F16) return 11;
  return dtype == DType::F32 ? 24 : 53;
}

Value fractions(const RandomBits& words, int bits) {
  const Value whole =
      bits > 24
          ? convert(shift_right_logical(wide_bits(words), 64 - bits), DType::F64)
          : convert(convert(shift_right_logical(words[0], 32 - bits), DType::I32), DType::F32);
  return whole * std::ldexp(1.0, -bits);
}

Value open_uniform(const RandomBits& words, DType dtype) {
  const int bits = significand_bits(widened(dtype)) - 1;
  return fractions(words, bits) + std::ldexp(0.5, -bits);
}

Value standard_normal(const RandomBits& words, DType dtype) {
  return std::numbers::sqrt2 * chlo("chlo.erf_inv", {2 * open_uniform(words, dtype) - 1});
}

Random subkey(const Random& key, Value number) {
  const RandomBits words =
      threefry(key, {convert(number, DType::U32), full_like(key.low, 0xffffffffU)});
  return {words[0], words[1]};
}

Value uniform(const Random& key, const Type& type) {
  return fractions(random_words(key, type.dims), type.dtype == DType::F64 ? 53 : 24);
}

}  // namespace torch_tpu::ops
