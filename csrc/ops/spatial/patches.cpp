// Sliding windows laid out as columns, and summed back.
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

// The windows along one axis.
struct Sliding {
  int64_t size, stride, dilation = 1, padding = 0;

  // [element of a window, window]: the position of each on the padded axis.
  Value positions(Builder& builder, int64_t length) const {
    const int64_t room = length + (2 * padding) - ((size - 1) * dilation) - 1;
    require(size >= 0 && stride > 0 && dilation > 0 && padding >= 0 && room >= 0, "bad window");
    const Type type{index_type(length + (2 * padding)), {size, (room / stride) + 1}};
    return as_coordinates(iota(builder, type, 0) * dilation + iota(builder, type, 1) * stride);
  }

  // Puts those two axes in the place of `axis`.
  Value unfold(Value x, int64_t axis) const {
    return gather(pad_in_dim(x, 0, axis, padding, padding), positions(x.builder(), x.size(axis)),
                  slices_along(axis, x.rank(), 2));
  }

  Value fold(Value windows, int64_t axis, int64_t length) const {
    Type type = windows.type();
    type.dims.erase(type.dims.begin() + axis);
    type.dims[axis] = length + (2 * padding);
    const Value sums =
        scatter(full(windows.builder(), type, 0), positions(windows.builder(), length), windows,
                slices_along(axis, type.rank(), 2), plus);
    return pad_in_dim(sums, 0, axis, -padding, -padding);
  }
};

LOWER("unfold_backward",
      [](Value grad, const Dims& input, int64_t dim, int64_t size, int64_t step) {
        if (input.empty()) return reshape(reduce_sum(grad, range(grad.rank())), {});
        const int64_t axis = wrap_dim(dim, std::ssize(input));
        return convert(Sliding{size, step}.fold(move_axis(widen(grad), grad.rank() - 1, axis), axis,
                                                input[axis]),
                       grad.dtype());
      });

std::pair<Sliding, Sliding> image_windows(Value x, const Dims& kernel, const Dims& dilation,
                                          const Dims& padding, const Dims& stride) {
  accept_only(is_inexact(x.dtype()) || x.dtype() == DType::Bool, "not implemented for ", x.dtype());
  for (const Dims* each : {&kernel, &dilation, &padding, &stride})
    require(each->size() == 2, "expected 2 values");
  require(kernel[0] > 0 && kernel[1] > 0, "kernel size should be greater than zero");
  return {{kernel[0], stride[0], dilation[0], padding[0]},
          {kernel[1], stride[1], dilation[1], padding[1]}};
}

LOWER("im2col", [](Value x, const Dims& kernel, const Dims& dilation, const Dims& padding,
                   const Dims& stride) {
  const auto [down, across] = image_windows(x, kernel, dilation, padding, stride);
  const int64_t axis = x.rank() - 2;
  require((axis == 1 || axis == 2) && count(x, range(axis - 1, x.rank())) > 0,
          "expected a non-empty 3D or 4D input");
  const Value patches =
      move_axis(down.unfold(across.unfold(x, axis + 1), axis), axis + 2, axis + 1);
  return reshape(patches,
                 concat(take(x.dims(), range(axis - 1)),
                        {x.size(axis - 1) * product(kernel), patches.size(-2) * patches.size(-1)}));
});

LOWER("col2im", [](Value x, const Dims& image, const Dims& kernel, const Dims& dilation,
                   const Dims& padding, const Dims& stride) {
  const auto [down, across] = image_windows(x, kernel, dilation, padding, stride);
  const int64_t axis = x.rank() - 1;
  require((axis == 1 || axis == 2) && image.size() == 2 && x.size(-2) > 0,
          "expected a non-empty 2D or 3D input");
  const Dims windows{down.positions(x.builder(), image[0]).size(1),
                     across.positions(x.builder(), image[1]).size(1)};
  require(x.size(-1) == product(windows) && x.size(-2) % product(kernel) == 0,
          "the columns do not match the windows");
  const Dims dims = concat(concat(take(x.dims(), range(axis - 1)), {x.size(-2) / product(kernel)}),
                           concat(kernel, windows));
  const Value patches = move_axis(reshape(widen(x), dims), axis + 1, axis + 2);
  return convert(across.fold(down.fold(patches, axis, image[0]), axis + 1, image[1]), x.dtype());
});

}  // namespace
}  // namespace torch_tpu::ops
