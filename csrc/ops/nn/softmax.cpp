// Softmax, its logarithm, and their gradients.
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

Dims axis_of(Value x, int64_t dim) {
  accept_floats(x.dtype());
  return wrap_dims(Dims{dim}, x.rank());
}

Value shifted(Value x, const Dims& axes) { return x - unreduce(reduce_max(x, axes), x, axes); }

Value total(Value x, const Dims& axes) {
  const Values known = x.builder().annotation(x, sum_along(axes));
  return unreduce(known.empty() ? reduce_sum(x, axes) : known[0], x, axes);
}

Value softmax(Value x, int64_t dim) {
  const Dims axes = axis_of(x, dim);
  const Value weights = exp(shifted(widen(x), axes));
  return weights / total(weights, axes);
}
LOWER("_softmax", softmax);

LOWER("_log_softmax", [](Op& op, Value input, int64_t dim) {
  const Dims axes = axis_of(input, dim);
  const Value x = widen(input);
  // The bound changes no result. Without it the TPU compiler makes the whole of this one fusion,
  // which writes its result out and cannot find the maximum during the matmul before it.
  Value top = reduce_max(x, axes);
  if (op.target().range_of(x.dtype()) == x.dtype()) top = maximum(top, -largest_finite(x.dtype()));
  const Value logits = x - unreduce(top, x, axes);
  const Value scale = log(reduce_sum(exp(logits), axes));
  const Value y = logits - unreduce(scale, x, axes);
  x.builder().annotate(y, shifted_along(axes), {x, top, scale});
  return y;
});

LOWER("_softmax_backward_data", [](Value grad, Value output, int64_t dim) {
  const Value y = widen(output);
  return y * (widen(grad) - total(widen(grad) * y, axis_of(y, dim)));
});

LOWER("_log_softmax_backward_data", [](Value grad, Value output, int64_t dim) {
  return widen(grad) - exp(widen(output)) * total(widen(grad), axis_of(output, dim));
});

}  // namespace
}  // namespace torch_tpu::ops
