#include "ops/packing.h"

#include <bit>
#include <cmath>
#include <utility>

#include "hlo/ops.h"

namespace torch_tpu::ops {
namespace {

using hlo::DType, hlo::Value;

// The 32- or 64-bit type in which a real scalar travels.
DType carrier(DType dtype) {
  if (byte_size(dtype) >= 4) return dtype;
  return is_float(dtype) ? DType::F32 : DType::I32;
}

Value next_words(hlo::Builder& builder, Value words, int64_t count) {
  const int64_t start = builder.extend(words, count);
  // Not hlo::slice, which would drop a slice of the whole array while the array is still growing.
  return builder.emit({.op = "stablehlo.slice",
                       .operands = {words},
                       .attributes = str("start_indices = array<i64: ", start,
                                         ">, limit_indices = array<i64: ", start + count,
                                         ">, strides = array<i64: 1>"),
                       .lists = {{start, 1}}},
                      {{DType::U32, {count}}})[0];
}

Value unpack(hlo::Builder& builder, Value words, DType dtype) {
  const int64_t count = byte_size(carrier(dtype)) / 4;
  const Value part = next_words(builder, words, count);
  return convert(bitcast_convert(count == 1 ? reshape(part, {}) : part, carrier(dtype)), dtype);
}

uint64_t integer_bits(const Number& number, DType dtype) {
  if (dtype == DType::Bool) return number.real != 0 || number.imag != 0 ? 1 : 0;
  if (number.integral()) return number.integer;
  return std::abs(number.real) < 0x1p63 ? static_cast<int64_t>(number.real) : INT64_MIN;
}

}  // namespace

Value Packing::add(hlo::Builder& builder, Value words, ScalarUse use) {
  uses_.push_back(use);
  const Value re = unpack(builder, words, real_type(use.dtype));
  return is_complex(use.dtype) ? complex(re, unpack(builder, words, real_type(use.dtype))) : re;
}

Value Packing::add_words(hlo::Builder& builder, Value words, uint32_t first, int64_t count) {
  for (uint32_t i = 0; std::cmp_less(i, count); ++i) uses_.push_back({first + i, DType::U32});
  return next_words(builder, words, count);
}

std::vector<uint32_t> Packing::pack(std::span<const Number> scalars) const {
  std::vector<uint32_t> words;
  words.reserve(uses_.size());
  for (const ScalarUse& use : uses_) {
    const Number& number = scalars[use.index];
    const bool wide = byte_size(real_type(use.dtype)) == 8;
    const auto push = [&](uint64_t bits) {
      words.push_back(static_cast<uint32_t>(bits));
      if (wide) words.push_back(static_cast<uint32_t>(bits >> 32));
    };
    const auto push_float = [&](double part) {
      push(wide ? std::bit_cast<uint64_t>(part)
                : std::bit_cast<uint32_t>(static_cast<float>(part)));
    };
    if (is_inexact(use.dtype)) {
      push_float(number.real);
      if (is_complex(use.dtype)) push_float(number.imag);
    } else {
      push(integer_bits(number, use.dtype));
    }
  }
  return words;
}

Value opaque_constant(hlo::Builder& builder, const Number& number, DType dtype) {
  const auto part = [&](const hlo::Term& literal) {
    const Value carried = constant(builder, carrier(real_type(dtype)), literal);
    return convert(hlo::optimization_barrier({carried})[0], real_type(dtype));
  };
  if (!is_inexact(dtype)) return part(integer_bits(number, dtype));
  const Value re = part(number.real);
  return is_complex(dtype) ? complex(re, part(number.imag)) : re;
}

}  // namespace torch_tpu::ops
