// Ops that fill a tensor without reading it.
#include <algorithm>

#include "ops/exact.h"

namespace torch_tpu::ops {
namespace {

LOWER("zero_", [](Op& op, const Type& self) { return full(op.builder(), self, 0); });

LOWER("fill_.Scalar fill_.Tensor", [](const Type& self, Operand value) {
  require(value.is_number() || value.tensor().rank() == 0, "fill_ only supports 0-dimension value");
  return broadcast_to(value.to(self.dtype), self.dims);
});

// Values in the program's text, where the compiler can fold them. The conformance run uses it.
LOWER("torch_tpu::constant_", [](Op& op, const Type& self, std::string_view digits) {
  return dense(op.builder(), self, digits);
});

// The length is the tensor's, so that ranges of one length share a program.
LOWER("torch_tpu::arange_", [](Op& op, const Type& self, Operand start, Operand step) {
  accept_only(is_integer(self.dtype) || is_float(self.dtype), "not implemented for ", self.dtype);
  const DType dtype =
      byte_size(self.dtype) < 4 && is_integer(self.dtype) ? DType::I32 : widened(self.dtype);
  const Value steps =
      convert(iota(op.builder(), {index_type(self.numel()), {self.numel()}}, 0), dtype);
  return reshape(convert(start.to(dtype) + steps * step.to(dtype), self.dtype), self.dims);
});

LOWER("torch_tpu::eye_", [](Op& op, const Type& self) {
  const Value shape = full(op.builder(), self, 0);
  return convert(eq(iota_like(shape, 0), iota_like(shape, 1)), self.dtype);
});

// With a base, its powers. Each half counts from its own end, so that both ends are exact.
LOWER("torch_tpu::linspace_", [](Op& op, const Type& self, Operand start, Operand end,
                                 std::optional<double> base) {
  accept_only(is_inexact(self.dtype), "not implemented for ", self.dtype);
  const DType dtype = widened(self.dtype);
  const int64_t last = std::max<int64_t>(self.numel() - 1, 1);
  const Value i = iota(op.builder(), {index_type(last), {self.numel()}}, 0);
  const Value step =
      exact_quotient(op, end.to(dtype) - start.to(dtype), constant(op.builder(), dtype, last));
  const Value points = select(2 * i < last, start.to(dtype) + step * convert(i, dtype),
                              end.to(dtype) - step * convert(last - i, dtype));
  return reshape(
      convert(base ? exact_power(op, scalar_like(points, *base), points) : points, self.dtype),
      self.dims);
});

}  // namespace
}  // namespace torch_tpu::ops
