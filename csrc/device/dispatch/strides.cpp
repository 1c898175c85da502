// How results are laid out where PyTorch's shape function does not say: as the CPU's kernel would.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "device/dispatch/signature.h"

namespace torch_tpu::device {
namespace {

using hlo::Dims;

// Dense, with the axes in `order` from the outermost.
c10::DimVector in_order(c10::IntArrayRef sizes, const Dims& order) {
  const c10::DimVector dense = c10::contiguous_strides(hlo::take(sizes.vec(), order));
  return c10::DimVector(hlo::take({dense.begin(), dense.end()}, hlo::inverse(order)));
}

// Axes of equal strides keep their order.
Dims outermost_first(const Dims& axes, c10::IntArrayRef strides) {
  Dims order = hlo::range(std::ssize(axes));
  std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(-strides[axes[i]], i); });
  return hlo::take(axes, order);
}

c10::DimVector pointwise(const std::vector<at::Tensor>& inputs) {
  const at::Tensor allocated;
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).check_all_same_device(false).add_output(allocated);
  config.declare_static_dtype_and_device(at::kByte,
                                         std::ranges::find_if(inputs, on_device)->device());
  for (const at::Tensor& input : inputs) config.add_const_input(input);
  return c10::DimVector(config.build().output().strides());
}

// The transformed axes are innermost, and a real signal's halved axis is the last of them.
c10::DimVector fourier(c10::IntArrayRef sizes, const at::Tensor& input, Dims axes, bool halved) {
  const auto rest = [&](const Dims& inner, c10::IntArrayRef strides) {
    return outermost_first(hlo::other_axes(input.dim(), inner), strides);
  };
  if (!halved) {
    return in_order(
        sizes, hlo::concat(rest(axes, input.strides()), outermost_first(axes, input.strides())));
  }
  const Dims last{axes.back()};
  const Dims batch = rest(axes, input.strides());
  axes.pop_back();
  if (input.is_complex() && !axes.empty()) {  // the other axes are transformed first
    return in_order(sizes,
                    hlo::concat(rest(last, fourier(input.sizes(), input, axes, false)), last));
  }
  return in_order(sizes,
                  hlo::concat(hlo::concat(batch, outermost_first(axes, input.strides())), last));
}

}  // namespace

c10::DimVector strides_for(ops::Strides rule, size_t result, c10::IntArrayRef sizes,
                           Arguments arguments) {
  using enum ops::Strides;
  std::vector<at::Tensor> inputs;
  for (const c10::IValue& value : arguments) {
    if (value.isTensor() && value.toTensor().defined()) inputs.push_back(value.toTensor());
  }
  const auto rank = std::ssize(sizes);
  if (rule == Pointwise) return pointwise(inputs);
  if (rule == Fourier || rule == HalvedFourier) {
    return fourier(sizes, inputs[0], arguments[1].toIntVector(), rule == HalvedFourier);
  }
  const at::Tensor& model = inputs.at(rule == Gradients ? result + 1 : 0);
  if ((rule == LikeFirst || rule == Gradients) && model.dim() == rank) {
    return c10::DimVector(at::infer_dense_strides(sizes, model.strides()));
  }
  const auto has_channels_last = [&](const at::Tensor& input) {
    return input.dim() == rank && input.suggest_memory_format() != at::MemoryFormat::Contiguous;
  };
  if (rule == Channels && std::ranges::any_of(inputs, has_channels_last)) {
    return in_order(sizes, hlo::concat(hlo::concat({0}, hlo::range(2, rank)), {1}));
  }
  if (rule == Columns && rank >= std::max<int64_t>(inputs[0].dim(), 2)) {
    return in_order(sizes, hlo::concat(hlo::range(rank - 2), {rank - 1, rank - 2}));
  }
  return c10::contiguous_strides(sizes);
}

}  // namespace torch_tpu::device
