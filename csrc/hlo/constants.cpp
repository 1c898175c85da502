#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <limits>

#include "hlo/attributes.h"
#include "hlo/ops.h"

namespace torch_tpu::hlo {
namespace {

std::string hex(uint64_t bits) {
  std::array<char, 16> digits{};
  const char* end = std::to_chars(digits.data(), digits.data() + digits.size(), bits, 16).ptr;
  return str("0x", std::string_view(digits.data(), end));
}

// What a literal is as a value of `dtype`: an integer's own value, and a float's bits.
int64_t literal_bits(DType dtype, const Term& literal) {
  if (dtype == DType::Bool) return literal.real != 0 ? 1 : 0;
  if (dtype == DType::F64) return std::bit_cast<int64_t>(literal.real);
  if (dtype == DType::F32) return std::bit_cast<uint32_t>(static_cast<float>(literal.real));
  require(is_integer(dtype), "constant: no literals of ", dtype);
  require(literal.integer || std::abs(literal.real) < 0x1p63, "constant: ", literal.real,
          " is not a ", dtype);
  const auto bits = static_cast<uint64_t>(literal.integer ? *literal.integer
                                                          : static_cast<int64_t>(literal.real));
  const auto spare = 64 - (8 * byte_size(dtype));
  return is_unsigned(dtype) ? static_cast<int64_t>(bits << spare >> spare)
                            : static_cast<int64_t>(bits << spare) >> spare;
}

std::string literal_text(DType dtype, const Term& literal) {
  const int64_t bits = literal_bits(dtype, literal);
  if (dtype == DType::Bool) return bits != 0 ? "true" : "false";
  if (is_float(dtype)) return hex(bits);
  return is_unsigned(dtype) ? str(static_cast<uint64_t>(bits)) : str(bits);
}

}  // namespace

Value constant(Builder& builder, DType dtype, const Term& literal) {
  if (literal.value) {
    require(literal.value.dtype() == dtype, "expected ", dtype, " but got ", literal.value.dtype());
    return literal.value;
  }
  if (is_complex(dtype)) {
    return complex(constant(builder, real_type(dtype), literal),
                   constant(builder, real_type(dtype), 0));
  }
  if (is_float(dtype) && byte_size(dtype) < 4)
    return convert(constant(builder, DType::F32, literal), dtype);
  const Type type{dtype, {}};
  return builder.emit(
      {.op = "stablehlo.constant",
       .attributes = str("value = dense<", literal_text(dtype, literal), "> : ", type),
       .amounts = {literal_bits(dtype, literal)}},
      {type})[0];
}

Value full(Builder& builder, const Type& type, const Term& literal) {
  return broadcast_to(constant(builder, type.dtype, literal), type.dims);
}

Value scalar_like(Value x, const Term& literal) {
  return constant(x.builder(), x.dtype(), literal);
}

Value full_like(Value x, const Term& literal) { return full(x.builder(), x.type(), literal); }

Value table(Builder& builder, DType dtype, std::span<const double> entries) {
  if (entries.empty()) return full(builder, {dtype, {0}}, 0);
  std::string text;
  Dims bits;
  for (double entry : entries) {
    text.append(text.empty() ? "" : ", ").append(literal_text(dtype, entry));
    bits.push_back(literal_bits(dtype, entry));
  }
  const Type type{dtype, {std::ssize(entries)}};
  return builder.emit({.op = "stablehlo.constant",
                       .attributes = str("value = dense<[", text, "]> : ", type),
                       .entries = std::move(bits)},
                      {type})[0];
}

Value dense(Builder& builder, const Type& type, std::string_view digits) {
  require(std::ssize(digits) == 2 * type.bytes() &&
              digits.find_first_not_of("0123456789abcdef") == std::string_view::npos,
          "constant: expected ", 2 * type.bytes(), " hexadecimal digits for ", type);
  if (type.numel() == 0) return full(builder, type, 0);
  // How MLIR packs booleans depends on its version.
  if (type.dtype == DType::Bool) return ne(dense(builder, {DType::U8, type.dims}, digits), 0);
  return builder.emit("stablehlo.constant", {}, type,
                      str("value = dense<\"0x", digits, "\"> : ", type));
}

Value iota(Builder& builder, const Type& type, int64_t axis) {
  check_axes("iota", {axis}, type.rank());
  require(type.dtype != DType::Bool, "iota: expected a number type");
  return builder.emit({.op = "stablehlo.iota",
                       .attributes = str("iota_dimension = ", axis, " : i64"),
                       .axes = {axis}},
                      {type})[0];
}

DType index_type(int64_t size) {
  return size <= std::numeric_limits<int32_t>::max() ? DType::I32 : DType::I64;
}

Value iota_like(Value x, int64_t axis) {
  return iota(x.builder(), {index_type(x.size(axis)), x.dims()}, axis);
}

Term lowest(DType dtype) {
  if (is_inexact(dtype)) return -std::numeric_limits<double>::infinity();
  return is_signed(dtype) ? std::numeric_limits<int64_t>::min() >> (64 - 8 * byte_size(dtype)) : 0;
}

Term highest(DType dtype) {
  if (is_inexact(dtype)) return std::numeric_limits<double>::infinity();
  return is_signed(dtype) ? std::numeric_limits<int64_t>::max() >> (64 - 8 * byte_size(dtype)) : -1;
}

}  // namespace torch_tpu::hlo
