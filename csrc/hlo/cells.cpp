#include "hlo/cells.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <unordered_map>

#include "hlo/ops.h"

namespace torch_tpu::hlo {
namespace {

// The cell of `dtype` that has the low bits of `bits`.
int64_t wrapped(uint64_t bits, DType dtype) {
  if (dtype == DType::Bool) return static_cast<int64_t>(bits & 1);
  const int64_t spare = 64 - (8 * byte_size(dtype));
  return is_signed(dtype) ? static_cast<int64_t>(bits << spare) >> spare
                          : static_cast<int64_t>(bits << spare >> spare);
}

double real_of(int64_t cell, DType dtype) {
  return std::bit_cast<float>(static_cast<uint32_t>(dtype == DType::BF16 ? cell << 16 : cell));
}

int64_t cell_of(float real, DType dtype) {
  const auto bits = std::bit_cast<uint32_t>(real);
  if (dtype == DType::F32) return bits;
  return std::isnan(real) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

int64_t saturated(double real, DType dtype) {
  const int digits = static_cast<int>(8 * byte_size(dtype)) - (is_signed(dtype) ? 1 : 0);
  const double end = std::ldexp(1, digits);
  if (real >= end) return static_cast<int64_t>(UINT64_MAX >> (64 - digits));
  if (real > 0) return static_cast<int64_t>(static_cast<uint64_t>(real));
  return is_signed(dtype) && real < 0 ? static_cast<int64_t>(std::max(real, -end)) : 0;
}

// For arithmetic and roots, a double that is rounded to float32 is what float32 would give.
using FloatOp = double (*)(double, double);
const std::unordered_map<std::string_view, FloatOp> kFloatOps{
    {"add", [](double a, double b) { return a + b; }},
    {"subtract", [](double a, double b) { return a - b; }},
    {"multiply", [](double a, double b) { return a * b; }},
    {"divide", [](double a, double b) { return a / b; }},
    {"remainder", [](double a, double b) { return std::fmod(a, b); }},
    {"maximum", [](double a, double b) { return a > b || std::isnan(a) ? a : b; }},
    {"minimum", [](double a, double b) { return a < b || std::isnan(a) ? a : b; }},
    {"power", [](double a, double b) { return std::pow(a, b); }},
    {"negate", [](double a, double) { return -a; }},
    {"abs", [](double a, double) { return std::abs(a); }},
    {"sign", [](double a, double) { return a > 0 || a < 0 ? std::copysign(1, a) : a; }},
    {"floor", [](double a, double) { return std::floor(a); }},
    {"ceil", [](double a, double) { return std::ceil(a); }},
    {"round_nearest_even", [](double a, double) { return std::nearbyint(a); }},
    {"sqrt", [](double a, double) { return std::sqrt(a); }},
    {"rsqrt", [](double a, double) { return 1 / std::sqrt(a); }},
    {"exponential", [](double a, double) { return std::exp(a); }},
    {"log", [](double a, double) { return std::log(a); }},
    {"log_plus_one", [](double a, double) { return std::log1p(a); }},
};

bool is_less(uint64_t a, uint64_t b, DType dtype) {
  return is_signed(dtype) ? static_cast<int64_t>(a) < static_cast<int64_t>(b) : a < b;
}

uint64_t quotient(uint64_t a, uint64_t b, DType dtype) {
  if (b == 0) return UINT64_MAX;
  if (!is_signed(dtype)) return a / b;
  return b == UINT64_MAX ? -a : static_cast<int64_t>(a) / static_cast<int64_t>(b);
}

uint64_t without_sign(uint64_t a, DType dtype) {
  return wrapped(a, unsigned_of_size(byte_size(dtype)));
}

// The result is wrapped afterwards.
using Bits = uint64_t;
using IntegerOp = Bits (*)(Bits, Bits, DType);
const std::unordered_map<std::string_view, IntegerOp> kIntegerOps{
    {"add", [](Bits a, Bits b, DType) { return a + b; }},
    {"subtract", [](Bits a, Bits b, DType) { return a - b; }},
    {"multiply", [](Bits a, Bits b, DType) { return a * b; }},
    {"divide", quotient},
    {"remainder", [](Bits a, Bits b, DType t) { return a - (b * quotient(a, b, t)); }},
    {"maximum", [](Bits a, Bits b, DType t) { return is_less(a, b, t) ? b : a; }},
    {"minimum", [](Bits a, Bits b, DType t) { return is_less(a, b, t) ? a : b; }},
    {"and", [](Bits a, Bits b, DType) { return a & b; }},
    {"or", [](Bits a, Bits b, DType) { return a | b; }},
    {"xor", [](Bits a, Bits b, DType) { return a ^ b; }},
    {"not", [](Bits a, Bits, DType) { return ~a; }},
    {"negate", [](Bits a, Bits, DType) { return -a; }},
    {"abs", [](Bits a, Bits, DType t) { return is_less(a, 0, t) ? -a : a; }},
    {"sign",
     [](Bits a, Bits, DType t) { return is_less(a, 0, t) ? ~Bits{} : std::min<Bits>(a, 1); }},
    {"shift_left", [](Bits a, Bits b, DType) { return b < 64 ? a << b : 0; }},
    {"shift_right_logical",
     [](Bits a, Bits b, DType t) { return b < 64 ? without_sign(a, t) >> b : 0; }},
    {"shift_right_arithmetic",
     [](Bits a, Bits b, DType t) -> Bits {
       return wrapped(a, signed_of_size(byte_size(t))) >> std::min<Bits>(b, 63);
     }},
};

std::string_view short_name(const Instruction& instruction) {
  return instruction.op.starts_with("stablehlo.") ? instruction.op.substr(10) : "";
}

// The attributes end with the direction's two letters and a bracket.
auto comparison(const Instruction& instruction) {
  const std::string_view all = instruction.attributes, way = all.substr(all.size() - 3, 2);
  const DType dtype = instruction.operands[0].dtype();
  const bool unordered = way == "NE", equal = way == "EQ" || way == "LE" || way == "GE";
  const bool less = unordered || way[0] == 'L', greater = unordered || way[0] == 'G';
  return [=](int64_t a, int64_t b) -> int64_t {
    const std::partial_ordering order =
        is_float(dtype) ? real_of(a, dtype) <=> real_of(b, dtype)
                        : std::partial_ordering(is_less(b, a, dtype) <=> is_less(a, b, dtype));
    const bool holds = (less && std::is_lt(order)) || (greater && std::is_gt(order)) ||
                       (std::is_eq(order) ? equal : unordered);
    return holds ? 1 : 0;
  };
}

}  // namespace

bool has_cells(DType dtype) {
  return !is_inexact(dtype) || dtype == DType::F32 || dtype == DType::BF16;
}

static_assert(std::endian::native == std::endian::little);

Cells cells_of(DType dtype, std::span<const std::byte> bytes) {
  const size_t size = byte_size(dtype);
  Cells cells(bytes.size() / size);
  for (size_t i = 0; i < cells.size(); ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes[i * size], size);
    cells[i] = wrapped(dtype == DType::Bool ? std::min<uint64_t>(bits, 1) : bits, dtype);
  }
  return cells;
}

std::vector<std::byte> bytes_of(DType dtype, const Cells& cells) {
  const size_t size = byte_size(dtype);
  std::vector<std::byte> bytes(cells.size() * size);
  for (size_t i = 0; i < cells.size(); ++i) std::memcpy(&bytes[i * size], &cells[i], size);
  return bytes;
}

Cells converted(Cells cells, DType from, DType to) {
  for (int64_t& cell : cells) {
    if (is_float(from)) {
      const double real = real_of(cell, from);
      cell = is_float(to) ? cell_of(static_cast<float>(real), to) : saturated(real, to);
    } else if (is_float(to)) {
      cell = cell_of(is_signed(from) ? static_cast<float>(cell)
                                     : static_cast<float>(static_cast<uint64_t>(cell)),
                     to);
    } else {
      cell = wrapped(cell, to);
    }
  }
  return cells;
}

bool can_apply(const Instruction& instruction) {
  const std::string_view name = short_name(instruction);
  if (name == "compare" || name == "select" || name == "convert" || name == "bitcast_convert")
    return true;
  return is_float(instruction.operands[0].dtype()) ? kFloatOps.contains(name)
                                                   : kIntegerOps.contains(name);
}

Cells apply(const Instruction& instruction, std::span<const Cells* const> operands, size_t count) {
  const auto at = [](const Cells* cells, size_t i) { return (*cells)[cells->size() == 1 ? 0 : i]; };
  Cells result(count);
  const auto each = [&](const auto& op) {
    for (size_t i = 0; i < count; ++i) result[i] = op(at(operands[0], i), at(operands.back(), i));
    return std::move(result);
  };
  const std::string_view name = short_name(instruction);
  const DType from = instruction.operands[0].dtype(), to = instruction.results[0].dtype();
  if (name == "select") {
    for (size_t i = 0; i < count; ++i) result[i] = at(operands[at(operands[0], i) != 0 ? 1 : 2], i);
    return result;
  }
  if (name == "compare") return each(comparison(instruction));
  if (name == "convert") return converted(each([](int64_t a, int64_t) { return a; }), from, to);
  if (name == "bitcast_convert") return each([&](int64_t a, int64_t) { return wrapped(a, to); });
  if (is_float(from)) {
    return each([&, op = kFloatOps.at(name)](int64_t a, int64_t b) {
      return cell_of(static_cast<float>(op(real_of(a, from), real_of(b, from))), to);
    });
  }
  return each(
      [&, op = kIntegerOps.at(name)](int64_t a, int64_t b) { return wrapped(op(a, b, to), to); });
}

}  // namespace torch_tpu::hlo
