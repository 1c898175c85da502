#include "hlo/type.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

namespace torch_tpu::hlo {
namespace {

struct Traits {
  std::string_view mlir, torch;
  int64_t bytes;
};

const Traits& traits(DType type) {
  static constexpr auto kTable = std::to_array<Traits>({
      {"i1", "Bool", 1},
      {"i8", "Char", 1},
      {"i16", "Short", 2},
      {"i32", "Int", 4},
      {"i64", "Long", 8},
      {"ui8", "Byte", 1},
      {"ui16", "UInt16", 2},
      {"ui32", "UInt32", 4},
      {"ui64", "UInt64", 8},
      {"f16", "Half", 2},
      {"bf16", "BFloat16", 2},
      {"f32", "Float", 4},
      {"f64", "Double", 8},
      {"complex<f32>", "ComplexFloat", 8},
      {"complex<f64>", "ComplexDouble", 16},
      {"f8E4M3FN", "Float8_e4m3fn", 1},
      {"f8E5M2", "Float8_e5m2", 1},
      {"f8E4M3FNUZ", "Float8_e4m3fnuz", 1},
      {"f8E5M2FNUZ", "Float8_e5m2fnuz", 1},
      {"f8E8M0FNU", "Float8_e8m0fnu", 1},
  });
  return kTable[static_cast<size_t>(type)];
}

DType widened(DType narrowest, int64_t bytes) {
  require(bytes <= 8, "no integer type has ", bytes, " bytes");
  return static_cast<DType>(static_cast<int>(narrowest) +
                            std::countr_zero(static_cast<uint64_t>(bytes)));
}

}  // namespace

int64_t byte_size(DType type) { return traits(type).bytes; }

double largest_finite(DType type) {
  switch (type) {
    case DType::F8E4M3FNUZ:
      return 240;
    case DType::F8E4M3FN:
      return 448;
    case DType::F8E5M2:
    case DType::F8E5M2FNUZ:
      return 57344;
    case DType::F16:
      return 65504;
    case DType::F8E8M0FNU:
      return 0x1p127;
    case DType::BF16:
      return 0x1.fep127;
    case DType::F32:
      return std::numeric_limits<float>::max();
    default:
      return std::numeric_limits<double>::max();
  }
}

DType unsigned_of_size(int64_t bytes) { return widened(DType::U8, bytes); }
DType signed_of_size(int64_t bytes) { return widened(DType::I8, bytes); }
std::string_view mlir_name(DType type) { return traits(type).mlir; }

int64_t product(std::span<const int64_t> dims) {
  int64_t total = 1;
  for (int64_t dim : dims) total *= dim;
  return total;
}

Dims range(int64_t first, int64_t last) {
  Dims values(std::max<int64_t>(last - first, 0));
  std::iota(values.begin(), values.end(), first);
  return values;
}

Dims other_axes(int64_t rank, const Dims& axes) {
  Dims rest = range(rank);
  std::erase_if(rest, [&](int64_t axis) { return contains(axes, axis); });
  return rest;
}

Dims take(const Dims& values, const Dims& indices) {
  Dims taken;
  for (int64_t i : indices) {
    require(i >= 0 && i < std::ssize(values), "axis ", i, " is out of range for ", values);
    taken.push_back(values[i]);
  }
  return taken;
}

Dims inverse(const Dims& permutation) {
  Dims result(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) result.at(permutation[i]) = i;
  return result;
}

Dims concat(Dims front, const Dims& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

bool contains(const Dims& values, int64_t value) {
  return std::ranges::find(values, value) != values.end();
}

Dims broadcast_shapes(const Dims& a, const Dims& b) {
  const int64_t rank = std::max(std::ssize(a), std::ssize(b));
  const auto size_at = [&](const Dims& dims, int64_t axis) {
    axis -= rank - std::ssize(dims);
    return axis < 0 ? 1 : dims[axis];
  };
  Dims result(rank);
  for (int64_t axis = rank - 1; axis >= 0; --axis) {
    const int64_t x = size_at(a, axis);
    const int64_t y = size_at(b, axis);
    require(x == y || x == 1 || y == 1, "The size of tensor a (", x,
            ") must match the size of tensor b (", y, ") at non-singleton dimension ", axis);
    result[axis] = x == 1 ? y : x;
  }
  return result;
}

void append(std::string& out, DType type) { out += traits(type).torch; }

void append(std::string& out, const Type& type) {
  out += "tensor<";
  for (int64_t dim : type.dims) {
    out += std::to_string(dim);
    out += 'x';
  }
  out += mlir_name(type.dtype);
  out += '>';
}

}  // namespace torch_tpu::hlo
