#include "ops/linalg/products.h"

#include "base/policy.h"

namespace torch_tpu::ops {
namespace {

Value summed_products(Value lhs, Value rhs, const DotAxes& axes, const Dims& result) {
  const Dims all = concat(result, take(lhs.dims(), axes.lhs_contracting));
  const Dims summed = range(std::ssize(result), std::ssize(all));
  int64_t next = std::ssize(axes.lhs_batching);
  const auto spread = [&](Value x, const Dims& batching, const Dims& contracting) {
    const Dims free = other_axes(x.rank(), concat(batching, contracting));
    const Dims places = concat(range(std::ssize(batching)), range(next, next + std::ssize(free)));
    next += std::ssize(free);
    return broadcast_in_dim(transpose(x, concat(concat(batching, free), contracting)), all,
                            concat(places, summed));
  };
  const Value left = spread(lhs, axes.lhs_batching, axes.lhs_contracting);
  const Value terms = left * spread(rhs, axes.rhs_batching, axes.rhs_contracting);
  return summed.empty() ? terms : reduce(terms, 0, summed, [](Value a, Value b) { return a + b; });
}

}  // namespace

Value tensordot(Value lhs, Value rhs, const DotAxes& axes, Precision precision, DType result) {
  const Dims dims = dot_dims(lhs, rhs, axes);
  const int64_t terms = product(dims) * product(take(lhs.dims(), axes.lhs_contracting));
  const bool summed = real_type(result) == DType::F64 && result == lhs.dtype() && terms > 0 &&
                      terms <= policy::kMostSummedTerms;
  return summed ? summed_products(lhs, rhs, axes, dims)
                : dot_general(lhs, rhs, axes, precision, result);
}

}  // namespace torch_tpu::ops
