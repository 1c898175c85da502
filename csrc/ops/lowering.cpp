#include "ops/lowering.h"

#include <ranges>

#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

auto& registry() {
  static auto& lowerings = *new std::map<std::string, Lowering, std::less<>>;
  return lowerings;
}

}  // namespace

const std::map<std::string, Lowering, std::less<>>& lowerings() { return registry(); }

bool define(std::string_view names, const Lowering& lowering) {
  for (const auto word : std::views::split(names, ' ')) {
    std::string name(word.begin(), word.end());
    if (name.find("::") == std::string::npos) name.insert(0, "aten::");
    require(registry().emplace(name, lowering).second, name, " has two lowerings");
  }
  return true;
}

namespace detail {

Reader::Reader(Op& op, Math math) : op_(op) {
  const Operation& operation = op.operation();
  DType dtype = operation.common;
  if (math == Math::Float && !is_inexact(dtype)) dtype = operation.default_float;
  if (!operation.expected.empty() && op.result().dtype != DType::Bool) dtype = op.result().dtype;
  promoted_ = dtype;
  const auto is_array = [](const Type& type) { return type.rank() > 0; };
  const bool stays_narrow = math == Math::Single && dtype == DType::BF16 &&
                            op.target().has_matrix_unit && operation.scalar_count == 0 &&
                            std::ranges::all_of(operation.operands, is_array);
  compute_ = math == Math::Exact || stays_narrow ? dtype : widened(dtype);
}

Values Reader::finish(Value result) const {
  if (!promoted_) return {result};
  Dims dims;
  for (const Type& type : op_.operation().operands) dims = broadcast_shapes(dims, type.dims);
  return {broadcast_to(result.dtype() == compute_ ? convert(result, *promoted_) : result, dims)};
}

template <>
Value Reader::read(const Argument& argument) const {
  if (!promoted_ || !compute_) return op_.tensor(argument.index);
  const Operand operand(op_, argument);
  // As on the CPU, a scalar is not rounded to a 16-bit type first.
  if (operand.is_number() || operand.tensor().rank() == 0) return operand.to(*compute_);
  return convert(operand.to(*promoted_), *compute_);
}

template <>
Values Reader::read(const Argument& argument) const {
  Values values;
  for (const Argument& item : argument.items) values.push_back(op_.tensor(item.index));
  return values;
}

template <>
Indices Reader::read(const Argument& argument) const {
  Indices indices(argument.items.size());
  for (size_t i = 0; i < indices.size(); ++i) {
    const Argument& item = argument.items[i];
    if (item.kind != Argument::Kind::None) indices[i] = op_.tensor(item.index);
  }
  return indices;
}

template <>
Random Reader::read(const Argument& argument) const {
  return {op_.scalar(argument.index, DType::U32), op_.scalar(argument.index + 1, DType::U32)};
}

template <>
Operand Reader::read(const Argument& argument) const {
  return {op_, argument};
}
template <>
Factor Reader::read(const Argument& argument) const {
  return {op_, argument};
}
template <>
Type Reader::read(const Argument& argument) const {
  return argument.type;
}
template <>
DType Reader::read(const Argument& argument) const {
  return argument.type.dtype;
}
template <>
Number Reader::read(const Argument& argument) const {
  return argument.number;
}
template <>
int64_t Reader::read(const Argument& argument) const {
  return argument.number.integer;
}
template <>
double Reader::read(const Argument& argument) const {
  return argument.number.real;
}
template <>
bool Reader::read(const Argument& argument) const {
  return argument.number.real != 0;
}
template <>
Dims Reader::read(const Argument& argument) const {
  return argument.ints;
}
template <>
std::string_view Reader::read(const Argument& argument) const {
  return argument.text;
}
template <>
Precision Reader::read(const Argument& argument) const {
  return static_cast<Precision>(argument.number.integer);
}

}  // namespace detail
}  // namespace torch_tpu::ops
