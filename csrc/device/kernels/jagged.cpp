// The dense ops beneath jagged nested tensors, whose own ops PyTorch has in Python.
#include <ATen/Dispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "device/dispatch/registration.h"
#include "device/kernels/composing.h"

namespace torch_tpu::device {
namespace {

const Tensor& only_offsets(at::TensorList offsets) {
  TORCH_CHECK_NOT_IMPLEMENTED(offsets.size() == 1, "only one jagged dimension is supported");
  TORCH_CHECK(offsets[0].dim() == 1 && offsets[0].size(0) > 0, "expected a vector of offsets");
  return offsets[0];
}

// A reduction pads with the end of its dtype's range, which a double may have rounded up.
at::Scalar padding_for(double padding, at::ScalarType type) {
  if (type == at::kBool) return padding > 0;
  if (!at::isIntegralType(type, /*includeBool=*/false)) return padding;
  return AT_DISPATCH_INTEGRAL_TYPES(type, "padding", [&]() -> at::Scalar {
    using Limits = std::numeric_limits<scalar_t>;
    if (padding >= static_cast<double>(Limits::max())) return Limits::max();
    return static_cast<scalar_t>(std::max(padding, static_cast<double>(Limits::min())));
  });
}

// The `rows` at `places`, or `padding` where they are not `wanted`.
Tensor rows_where(const Tensor& wanted, const Tensor& rows, const Tensor& places,
                  const at::Scalar& padding) {
  at::DimVector sizes(places.sizes());
  sizes.append(rows.sizes().begin() + 1, rows.sizes().end());
  if (rows.size(0) == 0) return rows.new_full(sizes, padding);
  Tensor mask = wanted;
  while (mask.dim() < std::ssize(sizes)) mask = mask.unsqueeze(-1);
  const Tensor found = rows.index_select(0, at::where(wanted, places, 0).flatten()).view(sizes);
  return at::where(mask, found, rows.new_full({}, padding));
}

Tensor jagged_to_padded(const Tensor& values, at::TensorList all_offsets, at::IntArrayRef lengths,
                        double padding) {
  const Tensor& offsets = only_offsets(all_offsets);
  TORCH_CHECK(lengths.size() == 1 && values.dim() > 0, "expected one length, and rows of values");
  const Tensor places =
      offsets.slice(0, 0, -1).unsqueeze(1).add(at::arange(lengths[0], offsets.options()));
  return rows_where(places.lt(offsets.slice(0, 1).unsqueeze(1)), values, places,
                    padding_for(padding, values.scalar_type()));
}

// As on CUDA, what lies beyond the padded length is zero.
Tensor padded_to_jagged(const Tensor& dense, at::TensorList all_offsets,
                        std::optional<int64_t> total) {
  const Tensor& offsets = only_offsets(all_offsets);
  TORCH_CHECK(dense.dim() > 1 && dense.size(0) == offsets.size(0) - 1,
              "expected a padded sequence for each of ", offsets.size(0) - 1, " offsets, but got ",
              dense.sizes());
  const Tensor tokens = at::arange(total ? *total : offsets[-1].item<int64_t>(), offsets.options());
  const Tensor sequences = at::searchsorted(offsets.slice(0, 1), tokens, false, /*right=*/true);
  const Tensor steps = tokens.sub(offsets.index_select(0, sequences));
  const Tensor held =
      steps.ge(0).logical_and(steps.lt(dense.size(1))).logical_and(sequences.lt(dense.size(0)));
  return rows_where(held, dense.flatten(0, 1), steps.add(sequences, dense.size(1)), 0);
}

// It looks at no tensor, and Python registers it for a fixed list of devices.
void jagged_dummy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

}  // namespace

void register_jagged_kernels(torch::Library& aten) {
  aten.impl("_jagged_to_padded_dense_forward", TORCH_FN(jagged_to_padded));
  aten.impl("_padded_dense_to_jagged_forward", TORCH_FN(padded_to_jagged));
  aten.impl("_nested_get_jagged_dummy", torch::CppFunction::makeFromBoxedFunction<&jagged_dummy>());
}

}  // namespace torch_tpu::device
