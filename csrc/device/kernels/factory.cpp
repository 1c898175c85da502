// Factories, which size their output before it is filled, and assertions.
#include <ATen/ScalarOps.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/logspace.h>
#include <ATen/ops/tril_indices.h>
#include <ATen/ops/triu_indices.h>
#include <torch/library.h>

#include "device/bridge.h"
#include "device/context.h"
#include "device/dispatch/registration.h"
#include "device/kernels/composing.h"

namespace torch_tpu::device {
namespace {

at::Tensor& arange(const at::Scalar& start, const at::Scalar& end, const at::Scalar& step,
                   at::Tensor& out) {
  const int64_t size = out.scalar_type() == at::kLong
                           ? at::native::compute_arange_size<int64_t>(start, end, step)
                           : at::native::compute_arange_size<double>(start, end, step);
  if (out.numel() != size) at::native::resize_output(out, {size});
  call_own("torch_tpu::arange_", {out, start, step});
  return out;
}

at::Tensor& closed_range(const at::Scalar& start, const at::Scalar& end, const at::Scalar& step,
                         at::Tensor& out) {
  at::native::compute_arange_size<double>(start, end, step);  // checks the bounds
  const auto size = static_cast<int64_t>((end.toDouble() - start.toDouble()) / step.toDouble()) + 1;
  if (out.numel() != size) out.resize_({size});
  call_own("torch_tpu::arange_", {out, start, step});
  return out;
}

at::Tensor& randperm(int64_t n, std::optional<at::Generator> generator, at::Tensor& out) {
  TORCH_CHECK(n >= 0, "n must be non-negative, got", n);
  out.resize_({n});
  call_own("torch_tpu::randperm_", {out, std::move(generator)});
  return out;
}

at::Tensor& eye(int64_t n, int64_t m, at::Tensor& out) {
  TORCH_CHECK(n >= 0 && m >= 0, n < 0 ? "n" : "m", " must be greater or equal to 0, got ",
              std::min(n, m));
  out.resize_({n, m});
  call_own("torch_tpu::eye_", {out});
  return out;
}

at::Tensor& square_eye(int64_t n, at::Tensor& out) { return eye(n, n, out); }

at::Tensor& spaced(const at::Scalar& start, const at::Scalar& end, int64_t steps,
                   std::optional<double> base, at::Tensor& out) {
  TORCH_CHECK(steps >= 0, "number of steps must be non-negative");
  if (out.numel() != steps) out.resize_({steps});
  // Whole numbers depend on the last bit of a float64, which a TPU does not have. They are a
  // constant, so the host makes them.
  if (!out.is_floating_point() && (base || !out.is_complex())) {
    const at::TensorOptions host(out.dtype());
    return out.copy_((base ? at::logspace(start, end, steps, *base, host)
                           : at::linspace(start, end, steps, host))
                         .view(out.sizes()));
  }
  TORCH_CHECK(out.is_complex() || !(start.isComplex() || end.isComplex()),
              "complex ends cannot be cast to ", out.scalar_type());
  call_own("torch_tpu::linspace_",
           {out, c10::scalar_to_tensor(start), c10::scalar_to_tensor(end), base});
  return out;
}

at::Tensor& linspace(const at::Scalar& start, const at::Scalar& end, int64_t steps,
                     at::Tensor& out) {
  return spaced(start, end, steps, std::nullopt, out);
}

at::Tensor& logspace(const at::Scalar& start, const at::Scalar& end, int64_t steps, double base,
                     at::Tensor& out) {
  return spaced(start, end, steps, base, out);
}

// These depend on nothing but their sizes, so the host makes them too.
template <auto kMake>
at::Tensor triangle_indices(int64_t rows, int64_t columns, int64_t offset,
                            std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                            std::optional<at::Device> device, std::optional<bool> pinned) {
  return kMake(rows, columns, offset, dtype, layout, at::kCPU, pinned)
      .to(at::Device(kDeviceType, index_of(device)));
}

void assert_async(const at::Tensor& self, c10::string_view message) {
  TORCH_CHECK(self.numel() == 1, "Boolean value of Tensor with ",
              self.numel() == 0 ? "no values" : "more than one value", " is ambiguous");
  check_later(self, message);
}

void assert_nonzero(const at::Tensor& self) {
  assert_async(self, "Expected Tensor with single nonzero value, but got zero");
}

}  // namespace

void register_factory_kernels(torch::Library& aten, torch::Library& own) {
  own.def("arange_(Tensor(a!) self, Scalar start, Scalar step) -> Tensor(a!)");
  own.def("randperm_(Tensor(a!) self, Generator? generator) -> Tensor(a!)");
  aten.impl("arange.start_out", TORCH_FN(arange));
  aten.impl("range.out", TORCH_FN(closed_range));
  aten.impl("randperm.generator_out", TORCH_FN(randperm));
  own.def("constant_(Tensor(a!) self, str digits) -> Tensor(a!)");
  own.def("eye_(Tensor(a!) self) -> Tensor(a!)");
  own.def("linspace_(Tensor(a!) self, Tensor start, Tensor end, float? base) -> Tensor(a!)");
  own.def("check(Tensor holds, str message) -> Tensor");
  aten.impl("eye.out", TORCH_FN(square_eye));
  aten.impl("eye.m_out", TORCH_FN(eye));
  aten.impl("linspace.out", TORCH_FN(linspace));
  aten.impl("logspace.out", TORCH_FN(logspace));
  aten.impl("tril_indices", TORCH_FN(triangle_indices<at::_ops::tril_indices::call>));
  aten.impl("triu_indices", TORCH_FN(triangle_indices<at::_ops::triu_indices::call>));
  aten.impl("_assert_async", TORCH_FN(assert_nonzero));
  aten.impl("_assert_async.msg", TORCH_FN(assert_async));
}

}  // namespace torch_tpu::device
