// Attribute text and checks that the ops share.
#pragma once

#include <string>

#include "hlo/ops.h"

namespace torch_tpu::hlo {

inline std::string array(const Dims& values) {
  return values.empty() ? "array<i64>" : str("array<i64: ", join(values), '>');
}

inline void check_axes(std::string_view op, const Dims& axes, int64_t rank) {
  require(std::ssize(other_axes(rank, axes)) + std::ssize(axes) == rank, op, ": axes ", axes,
          " are repeated or out of range for rank ", rank);
}

inline void check_same_dtype(std::string_view op, Value a, Value b) {
  require(a.dtype() == b.dtype(), op, ": expected one dtype, but got ", a.dtype(), " and ",
          b.dtype());
}

inline bool is_constant_tensor(Value x) {
  return x.builder().folding(x).source == Folding::Source::Tensor;
}

/// Keeps XLA from using a tensor's values while it compiles.
inline Value hidden_if_constant(Value x) {
  return is_constant_tensor(x) ? optimization_barrier({x})[0] : x;
}

inline std::vector<Type> types_of(const Values& values) {
  std::vector<Type> types;
  for (Value value : values) types.push_back(value.type());
  return types;
}

}  // namespace torch_tpu::hlo
