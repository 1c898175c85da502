#include <algorithm>
#include <array>

#include "hlo/attributes.h"
#include "hlo/ops.h"

namespace torch_tpu::hlo {
namespace {

// Sets of element types.
constexpr unsigned kBool = 1, kSigned = 2, kUnsigned = 4, kFloat = 8, kComplex = 16;
constexpr unsigned kInteger = kSigned | kUnsigned;
constexpr unsigned kInexact = kFloat | kComplex;
constexpr unsigned kNumber = kInteger | kInexact;
constexpr unsigned kOrdered = kBool | kInteger | kFloat;

void check_dtype(std::string_view op, DType dtype, unsigned accepted) {
  unsigned kind = kBool;
  if (is_signed(dtype)) kind = kSigned;
  if (is_unsigned(dtype)) kind = kUnsigned;
  if (is_float(dtype)) kind = kFloat;
  if (is_complex(dtype)) kind = kComplex;
  require<Error::Kind::NotImplemented>((kind & accepted) != 0, '"', op.substr(op.find('.') + 1),
                                       "\" not implemented for '", dtype, '\'');
}

// XLA moves transposes past an elementwise op, and its evaluator then takes the elements of
// constants in their order in memory, whatever the result's layout.
void hide_one_table(Values& operands) {
  const auto form = [](Value x) { return x.builder().folding(x).form; };
  Value& last = *std::ranges::max_element(operands, {}, form);
  if (form(last) == Folding::Form::Table) last = optimization_barrier({last})[0];
}

Value elementwise(std::string_view op, Values operands, DType result, std::string attributes = {}) {
  Dims dims;
  for (Value operand : operands) dims = broadcast_shapes(dims, operand.dims());
  if (dims.size() > 1) hide_one_table(operands);
  for (Value& operand : operands) operand = broadcast_to(operand, dims);
  Builder& builder = operands[0].builder();
  return builder.emit({.op = op,
                       .operands = std::move(operands),
                       .attributes = std::move(attributes),
                       .elementwise = true},
                      {{result, dims}})[0];
}

Values pair(std::string_view op, const Term& a, const Term& b) {
  const Value x = a.value ? a.value : scalar_like(b.value, a);
  const Value y = b.value ? b.value : scalar_like(x, b);
  check_same_dtype(op, x, y);
  return {x, y};
}

Value unary(std::string_view op, unsigned accepted, Value x) {
  check_dtype(op, x.dtype(), accepted);
  return elementwise(op, {x}, x.dtype());
}

Value binary(std::string_view op, unsigned accepted, const Term& a, const Term& b) {
  const Values operands = pair(op, a, b);
  check_dtype(op, operands[0].dtype(), accepted);
  return elementwise(op, operands, operands[0].dtype());
}

Value compare(std::string_view direction, unsigned accepted, const Term& a, const Term& b) {
  const Values operands = pair("compare", a, b);
  const DType dtype = operands[0].dtype();
  check_dtype("compare", dtype, accepted);
  // The type is optional, but without it StableHLO's folder takes every integer as unsigned.
  std::string_view type = is_signed(dtype) ? "SIGNED" : "UNSIGNED";
  if (is_inexact(dtype)) type = "FLOAT";
  return elementwise(
      "stablehlo.compare", operands, DType::Bool,
      str("compare_type = #stablehlo<comparison_type ", type,
          ">, comparison_direction = #stablehlo<comparison_direction ", direction, '>'));
}

// StableHLO's folder, which runs before XLA, gets the floats below wrong. Programs that it cannot
// fold keep the plain forms, which XLA's patterns look for.
bool float_may_fold(Value x) { return is_float(x.dtype()) && x.builder().folding(x).possible; }

// The folder drops a NaN. A literal is never one.
Value extremum(std::string_view op, const Term& a, const Term& b) {
  const Values both = pair(op, a, b);
  Value result = binary(op, kOrdered, both[0], both[1]);
  if (!std::ranges::all_of(both, float_may_fold)) return result;
  for (const Value x : {a.value, b.value}) {
    if (x) result = select(is_nan(x), x, result);
  }
  return result;
}

// The folder divides integers on the host, where a divisor of 0 ends the process. XLA leaves that
// result open. It multiplies by the inverse of a constant, which is 0 for a large one.
Value division(std::string_view op, unsigned accepted, const Term& a, const Term& b) {
  if (!b.value) return binary(op, accepted, a, b);
  const bool whole = is_integer(b.value.dtype());
  return binary(op, accepted, a, whole ? select(eq(b, 0), 1, b) : hidden_if_constant(b.value));
}

// Between unsigned types. The lowest part comes first.
Value split_bits(Value x, DType narrow) {
  const Type parts{x.dtype(), concat(x.dims(), {byte_size(x.dtype()) / byte_size(narrow)})};
  const Value places = iota(x.builder(), {DType::U32, parts.dims}, x.rank());
  return convert(shift_right_logical(broadcast_in_dim(x, parts.dims, range(x.rank())),
                                     convert(places * (8 * byte_size(narrow)), x.dtype())),
                 narrow);
}

Value joined_bits(Value parts, DType wide) {
  const int64_t size = byte_size(parts.dtype());
  require(parts.size(-1) == byte_size(wide) / size, "bitcast_convert: cannot make ", wide, " of ",
          parts.type());
  const int64_t last = parts.rank() - 1;
  const auto part = [&](int64_t i) { return convert(slice_in_dim(parts, last, i, i + 1), wide); };
  Value whole = part(0);
  for (int64_t i = 1; i < parts.size(last); ++i) whole = whole | shift_left(part(i), 8 * size * i);
  return reshape(whole, take(parts.dims(), range(last)));
}

}  // namespace

Value convert(Value x, DType dtype) {
  const DType from = x.dtype();
  if (from == dtype) return x;
  if (dtype == DType::Bool) return ne(x, 0);
  if (is_complex(dtype)) {
    return complex(convert(real(x), real_type(dtype)), convert(imag(x), real_type(dtype)));
  }
  if (is_complex(from)) return convert(real(x), dtype);
  // XLA takes a product with a converted mask for a selection, in which NaN times false is 0.
  if (from == DType::Bool && is_float(dtype)) return select(x, constant(x.builder(), dtype, 1), 0);
  // XLA saturates a float that is out of range, where C++ on the CPU wraps it through an int.
  if (is_float(from) && is_integer(dtype) && byte_size(dtype) < 4) x = convert(x, DType::I32);
  const bool is_exact = is_integer(from) && byte_size(from) == 1 && byte_size(dtype) == 2;
  if (from != DType::F32 && is_float(dtype) && byte_size(dtype) < 4 && !is_exact)
    x = convert(x, DType::F32);
  return elementwise("stablehlo.convert", {x}, dtype);
}

Value bitcast_convert(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  for (DType each : {x.dtype(), dtype}) check_dtype("bitcast", each, kInteger | kFloat);
  const int64_t from = byte_size(x.dtype());
  const int64_t to = byte_size(dtype);
  if (from == to) return elementwise("stablehlo.bitcast_convert", {x}, dtype);
  // XLA's CUDA compiler aborts on a fused bitcast that changes width, so that is made of shifts.
  const Value bits = bitcast_convert(x, unsigned_of_size(from));
  const DType other = unsigned_of_size(to);
  return bitcast_convert(from > to ? split_bits(bits, other) : joined_bits(bits, other), dtype);
}

Value select(Value condition, const Term& on_true, const Term& on_false) {
  require(condition.dtype() == DType::Bool, "select: expected a Bool condition, but got ",
          condition.dtype());
  const Values branches = pair("select", on_true, on_false);
  return elementwise("stablehlo.select", {condition, branches[0], branches[1]},
                     branches[0].dtype());
}

Value clamp(const Term& low, Value x, const Term& high) { return minimum(maximum(x, low), high); }

Value complex(Value re, Value im) {
  check_same_dtype("complex", re, im);
  require(re.dtype() == DType::F32 || re.dtype() == DType::F64,
          "complex: expected Float or Double parts, but got ", re.dtype());
  return elementwise("stablehlo.complex", {re, im},
                     re.dtype() == DType::F32 ? DType::C64 : DType::C128);
}

Value real(Value x) {
  return is_complex(x.dtype()) ? elementwise("stablehlo.real", {x}, real_type(x.dtype())) : x;
}

Value imag(Value x) {
  if (!is_complex(x.dtype())) return full_like(x, 0);
  return elementwise("stablehlo.imag", {x}, real_type(x.dtype()));
}

Value conj(Value x) { return is_complex(x.dtype()) ? complex(real(x), -imag(x)) : x; }

Value operator+(const Term& a, const Term& b) {
  const bool logical = (a.value ? a : b).value.dtype() == DType::Bool;
  return logical ? a | b : binary("stablehlo.add", kNumber, a, b);
}

Value operator*(const Term& a, const Term& b) {
  const bool logical = (a.value ? a : b).value.dtype() == DType::Bool;
  return logical ? a & b : binary("stablehlo.multiply", kNumber, a, b);
}

Value operator-(const Term& a, const Term& b) {
  return binary("stablehlo.subtract", kNumber, a, b);
}
Value operator/(const Term& a, const Term& b) {
  return division("stablehlo.divide", kNumber, a, b);
}
Value operator&(const Term& a, const Term& b) {
  return binary("stablehlo.and", kBool | kInteger, a, b);
}
Value operator|(const Term& a, const Term& b) {
  return binary("stablehlo.or", kBool | kInteger, a, b);
}
Value operator^(const Term& a, const Term& b) {
  return binary("stablehlo.xor", kBool | kInteger, a, b);
}
Value operator<(const Term& a, const Term& b) { return compare("LT", kOrdered, a, b); }
Value operator<=(const Term& a, const Term& b) { return compare("LE", kOrdered, a, b); }
Value operator>(const Term& a, const Term& b) { return compare("GT", kOrdered, a, b); }
Value operator>=(const Term& a, const Term& b) { return compare("GE", kOrdered, a, b); }
Value eq(const Term& a, const Term& b) { return compare("EQ", kBool | kNumber, a, b); }
Value ne(const Term& a, const Term& b) { return compare("NE", kBool | kNumber, a, b); }
Value maximum(const Term& a, const Term& b) { return extremum("stablehlo.maximum", a, b); }
Value minimum(const Term& a, const Term& b) { return extremum("stablehlo.minimum", a, b); }
Value remainder(const Term& a, const Term& b) {
  return division("stablehlo.remainder", kInteger | kFloat, a, b);
}
Value power(const Term& a, const Term& b) { return binary("stablehlo.power", kNumber, a, b); }
Value atan2(const Term& a, const Term& b) { return binary("stablehlo.atan2", kFloat, a, b); }
Value shift_left(const Term& a, const Term& b) {
  return binary("stablehlo.shift_left", kInteger, a, b);
}
Value shift_right_logical(const Term& a, const Term& b) {
  return binary("stablehlo.shift_right_logical", kInteger, a, b);
}
Value shift_right_arithmetic(const Term& a, const Term& b) {
  return binary("stablehlo.shift_right_arithmetic", kInteger, a, b);
}

Value operator-(Value x) { return unary("stablehlo.negate", kNumber, x); }
Value operator~(Value x) { return unary("stablehlo.not", kBool | kInteger, x); }
Value floor(Value x) { return unary("stablehlo.floor", kFloat, x); }
Value ceil(Value x) { return unary("stablehlo.ceil", kFloat, x); }
Value round_nearest_even(Value x) { return unary("stablehlo.round_nearest_even", kFloat, x); }
Value sqrt(Value x) { return unary("stablehlo.sqrt", kInexact, x); }
Value rsqrt(Value x) { return unary("stablehlo.rsqrt", kInexact, x); }
Value exp(Value x) { return unary("stablehlo.exponential", kInexact, x); }
Value expm1(Value x) { return unary("stablehlo.exponential_minus_one", kInexact, x); }
Value log(Value x) { return unary("stablehlo.log", kInexact, x); }
Value log1p(Value x) { return unary("stablehlo.log_plus_one", kInexact, x); }
Value logistic(Value x) { return unary("stablehlo.logistic", kInexact, x); }
Value sin(Value x) { return unary("stablehlo.sine", kInexact, x); }
Value cos(Value x) { return unary("stablehlo.cosine", kInexact, x); }
Value tan(Value x) { return unary("stablehlo.tan", kInexact, x); }
Value tanh(Value x) { return unary("stablehlo.tanh", kInexact, x); }
Value is_nan(Value x) { return ne(x, x); }

Value sign(Value x) {
  const Value plain = unary("stablehlo.sign", kSigned | kInexact, x);
  // The folder gives -0 and NaN a sign.
  return float_may_fold(x) ? select((x < 0) | (x > 0), plain, x) : plain;
}

Value abs(Value x) {
  if (is_unsigned(x.dtype())) return x;
  check_dtype("abs", x.dtype(), kNumber);
  return elementwise("stablehlo.abs", {x}, real_type(x.dtype()));
}

Value chlo(std::string_view op, const Values& operands) {
  for (Value operand : operands) check_same_dtype(op, operands[0], operand);
  constexpr std::array kTakeComplex{"chlo.acos", "chlo.acosh", "chlo.asin", "chlo.asinh",
                                    "chlo.atan", "chlo.atanh", "chlo.cosh", "chlo.sinh"};
  const bool takes_complex = std::ranges::find(kTakeComplex, op) != kTakeComplex.end();
  check_dtype(op, operands[0].dtype(), takes_complex ? kInexact : kFloat);
  return elementwise(op, operands, operands[0].dtype());
}

}  // namespace torch_tpu::hlo
