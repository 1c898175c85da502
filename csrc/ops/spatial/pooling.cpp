// Pooling over the last two or three axes, and the gradients.
#include <algorithm>
#include <utility>

#include "ops/exact.h"

namespace torch_tpu::ops {
namespace {

// What the schema says about the windows of a pooling over `axes` axes.
struct Pooling {
  size_t axes;
  Dims kernel, stride, padding, dilation = {1};

  int64_t first_axis(const Dims& input) const {
    const auto first = std::ssize(input) - static_cast<int64_t>(axes);
    require(
        (first == 1 || first == 2) && product(take(input, range(first - 1, std::ssize(input)))) > 0,
        "bad input for pooling");
    return first;
  }

  Window window(const Dims& input, bool ceil_mode) const {
    Window window = Window{}.completed(input.size());
    for (size_t i = 0; i < axes; ++i) {
      const size_t axis = first_axis(input) + i;
      const int64_t size = window.sizes[axis] = expand_param(kernel, axes)[i];
      const int64_t step = window.strides[axis] =
          expand_param(stride.empty() ? kernel : stride, axes)[i];
      const int64_t low = window.low[axis] = expand_param(padding, axes)[i];
      window.dilations[axis] = expand_param(dilation, axes)[i];
      const int64_t extent = ((size - 1) * window.dilations[axis]) + 1;
      const int64_t room = input[axis] + (2 * low) - extent + (ceil_mode ? step - 1 : 0);
      require(step > 0 && low >= 0 && low <= size / 2 && room >= 0, "bad window");
      int64_t last_start = room / step * step;
      if (ceil_mode && last_start >= input[axis] + low) last_start -= step;  // it must start inside
      window.high[axis] = std::max<int64_t>(last_start + extent - input[axis] - low, 0);
      // EfficientNet pools its 7 x 7 planes in a window of 1280 x 1280.
      if (extent == size && size > input[axis] + (2 * low)) {
        window.sizes[axis] = input[axis] + (2 * low);
        window.strides[axis] = 1;
        window.high[axis] = low;
      }
    }
    return window;
  }
};

// Each element's position within its plane.
Value plane_positions(Value x, int64_t first) {
  Value position = iota_like(x, first);
  for (int64_t axis = first + 1; axis < x.rank(); ++axis)
    position = position * x.size(axis) + iota_like(x, axis);
  return position;
}

Values extreme_inits(Value x, Value positions) {
  return {scalar_like(x, lowest(x.dtype())), scalar_like(positions, highest(positions.dtype()))};
}

template <size_t kAxes>
Values max_pool(Value x, const Dims& kernel, const Dims& stride, const Dims& padding,
                const Dims& dilation, bool ceil_mode) {
  accept_only(x.dtype() != DType::Bool, "not implemented for Bool");
  const Pooling pooling{kAxes, kernel, stride, padding, dilation};
  const Window window = pooling.window(x.dims(), ceil_mode);
  const Value positions = plane_positions(x, pooling.first_axis(x.dims()));
  // Two reductions, so that XLA drops the slow one for the indices, which are seldom read.
  const Values best = reduce_window({x, positions}, extreme_inits(x, positions), window,
                                    extreme_with_position(true));
  return {reduce_window(x, lowest(x.dtype()), window, maximum), convert(best[1], DType::I64)};
}
LOWER("max_pool2d_with_indices", max_pool<2>);
LOWER("max_pool3d_with_indices", max_pool<3>, Strides::Channels);

// Zeros of shape `dims`, with `values` at the positions `indices` of each plane of `axes` axes.
Value place_in_planes(Value values, Value indices, const Dims& dims, size_t axes,
                      const Combiner& combine) {
  require(values.dims() == indices.dims(), "the indices do not match the values");
  if (values.numel() == 0) return full(values.builder(), {values.dtype(), dims}, 0);
  const int64_t planes = product(std::span(dims).first(dims.size() - axes));
  const Value zeros = full(values.builder(), {values.dtype(), {planes, product(dims) / planes}}, 0);
  const Dims flat{planes, values.numel() / planes};
  return reshape(scatter(zeros, as_coordinates(reshape(convert(indices, DType::I32), flat)),
                         reshape(values, flat), elements_along(1, 2), combine),
                 dims);
}

template <size_t kAxes>
Value from_indices(Value grad, const Type& input, Value indices) {
  return convert(place_in_planes(widen(grad), indices, input.dims, kAxes, plus), input.dtype);
}
LOWER("adaptive_max_pool2d_backward", from_indices<2>);
LOWER("adaptive_max_pool3d_backward", from_indices<3>);

// Where the windows start along one axis: [plane, window]. The arithmetic is in the input's dtype,
// as on the CPU.
Value fractional_starts(const Op& op, Value shift, int64_t last_start, int64_t windows) {
  const Value i = iota(shift.builder(), {DType::I32, {shift.size(0), windows}}, 1);
  const Value step = exact_quotient(op, scalar_like(shift, last_start),
                                    scalar_like(shift, std::max<int64_t>(windows - 1, 1)));
  const Value start = convert((convert(i, shift.dtype()) + shift) * step, DType::I32) -
                      convert(shift * step, DType::I32);
  return select(i < windows - 1, start, last_start);
}

template <size_t kAxes>
Values fractional_max_pool(Op& op, Value x, const Dims& kernel, const Dims& sizes, Value samples) {
  const int64_t first = Pooling{kAxes}.first_axis(real_float(x).dims());
  const Dims leading = concat(Dims(2 - first, 1), take(x.dims(), range(first)));
  require(samples.dtype() == x.dtype() && samples.rank() == 3 && samples.size(1) == leading[1] &&
              samples.size(2) == kAxes,
          "bad random samples");
  const int64_t planes = product(leading);
  const Value shifts = reshape(slice_in_dim(samples, 0, 0, leading[0]), {planes, kAxes});
  const Type windows{DType::I32, concat(concat({planes}, sizes), kernel)};
  Value positions = full(x.builder(), windows, 0);
  for (int64_t i = 0; std::cmp_less(i, kAxes); ++i) {
    const int64_t which = kAxes == 2 ? 1 - i : i;  // in two dimensions the width's comes first
    const Value starts = fractional_starts(op, slice_in_dim(shifts, 1, which, which + 1),
                                           x.size(first + i) - kernel[i], sizes[i]);
    positions = positions * x.size(first + i) + broadcast_in_dim(starts, windows.dims, {0, i + 1}) +
                iota_like(positions, 1 + kAxes + i);
  }
  const Value cells = gather(reshape(x, {planes, x.numel() / planes}), as_coordinates(positions),
                             elements_along(1, 2));
  return reduce({cells, positions}, extreme_inits(x, positions), range(1 + kAxes, windows.rank()),
                extreme_with_position(true));
}
LOWER("fractional_max_pool2d", fractional_max_pool<2>);
LOWER("fractional_max_pool3d", fractional_max_pool<3>);

template <size_t kAxes>
Value fractional_max_pool_backward(Value grad, const Type& input, const Dims& /*kernel*/,
                                   const Dims& /*sizes*/, Value indices) {
  return from_indices<kAxes>(grad, input, indices);
}
LOWER("fractional_max_pool2d_backward", fractional_max_pool_backward<2>);
LOWER("fractional_max_pool3d_backward", fractional_max_pool_backward<3>);

template <size_t kAxes>
Value max_pool_backward(Op& op, Value grad, Value x, const Dims& kernel, const Dims& stride,
                        const Dims& padding, const Dims& dilation, bool ceil_mode, Value indices) {
  if (x.numel() == 0) return x;
  if (x.rank() == kAxes + 1) {  // a TPU's select_and_scatter wants two axes that it does not pool
    const auto batched = [](Value v) { return reshape(v, concat({1}, v.dims())); };
    return reshape(max_pool_backward<kAxes>(op, batched(grad), batched(x), kernel, stride, padding,
                                            dilation, ceil_mode, batched(indices)),
                   x.dims());
  }
  const Window window =
      Pooling{kAxes, kernel, stride, padding, dilation}.window(x.dims(), ceil_mode);
  // select_and_scatter has no dilation, and libtpu does not emulate it in 64 bits.
  if (product(window.dilations) > 1 || byte_size(x.dtype()) > 4 || op.target().reorders_windows)
    return from_indices<kAxes>(grad, x.type(), indices);
  return convert(select_and_scatter(widen(x), widen(grad), window,
                                    [](Value a, Value b) { return (a >= b) | is_nan(a); }),
                 x.dtype());
}
LOWER("max_pool2d_with_indices_backward", max_pool_backward<2>);
LOWER("max_pool3d_with_indices_backward", max_pool_backward<3>, Strides::Channels);

template <size_t kAxes>
Value max_unpool(Op& op, Value x, Value indices, const Dims& sizes) {
  require(indices.dtype() == DType::I64 && sizes.size() == kAxes, "bad indices or output size");
  const int64_t first = Pooling{kAxes}.first_axis(real_float(x).dims());
  op.check((indices >= 0) & (indices < product(sizes)), Error::Kind::Runtime,
           "Found an invalid max index");
  return place_in_planes(x, indices, concat(take(x.dims(), range(first)), sizes), kAxes, replace);
}
LOWER("max_unpool2d", max_unpool<2>, Strides::Channels);
LOWER("max_unpool3d", max_unpool<3>);

// What the sum of each window of `pooled` is divided by.
Value window_divisor(Value pooled, int64_t axes, const Dims& input, const Window& window,
                     bool count_padding, std::optional<int64_t> fixed) {
  if (fixed) return scalar_like(pooled, *fixed);
  Value divisor = scalar_like(pooled, 1);
  for (int64_t axis = pooled.rank() - axes; axis < pooled.rank(); ++axis) {
    const int64_t margin = count_padding ? window.low[axis] : 0;
    const Value start =
        iota(pooled.builder(), {DType::I32, {pooled.size(axis)}}, 0) * window.strides[axis] -
        window.low[axis];
    const Value length =
        minimum(start + window.sizes[axis], input[axis] + margin) - maximum(start, -margin);
    divisor = divisor * along(convert(length, pooled.dtype()), pooled, axis);
  }
  return divisor;
}

template <size_t kAxes>
Value avg_pool(Value x, const Dims& kernel, const Dims& stride, const Dims& padding, bool ceil_mode,
               bool count_padding, std::optional<int64_t> divisor) {
  const Window window = Pooling{kAxes, kernel, stride, padding}.window(x.dims(), ceil_mode);
  accept_only(is_float(x.dtype()) || x.dtype() == DType::I64, "not implemented for ", x.dtype());
  const Value sums = reduce_window(widen(x), 0, window, plus);
  return sums / window_divisor(sums, kAxes, x.dims(), window, count_padding, divisor);
}
LOWER("avg_pool2d", avg_pool<2>);
LOWER("avg_pool3d", avg_pool<3>);

template <size_t kAxes>
Value avg_pool_backward(Value grad, const Type& input, const Dims& kernel, const Dims& stride,
                        const Dims& padding, bool ceil_mode, bool count_padding,
                        std::optional<int64_t> divisor) {
  const Window window = Pooling{kAxes, kernel, stride, padding}.window(input.dims, ceil_mode);
  const Value shares =
      widen(grad) / window_divisor(widen(grad), kAxes, input.dims, window, count_padding, divisor);
  Dims low(grad.rank());
  Dims high(grad.rank());
  Dims gaps(grad.rank());
  for (int64_t axis = grad.rank() - kAxes; axis < grad.rank(); ++axis) {
    gaps[axis] = window.strides[axis] - 1;
    low[axis] = window.sizes[axis] - 1 - window.low[axis];
    high[axis] =
        input.dims[axis] + window.low[axis] - 1 - ((grad.size(axis) - 1) * window.strides[axis]);
  }
  return reduce_window(pad(shares, 0, low, high, gaps), 0, {.sizes = window.sizes}, plus);
}
LOWER("avg_pool2d_backward", avg_pool_backward<2>);
LOWER("avg_pool3d_backward", avg_pool_backward<3>);

// Adaptive windows vary in length, so each axis is a masked reduction; a product would let one
// infinity spoil other windows. This puts a new axis of `size` before `axis`, to be kept.
struct AdaptiveAxis {
  AdaptiveAxis(Value x, int64_t axis, int64_t size, bool backward) : axis(axis), dims(x.dims()) {
    const int64_t cells = backward ? size : x.size(axis);
    const int64_t windows = backward ? x.size(axis) : size;
    dims.insert(dims.begin() + axis, size);
    const Value window = iota_like(spread(x), backward ? axis + 1 : axis);
    const Value cell = iota_like(spread(x), backward ? axis : axis + 1);
    const Value start = window * cells / windows;
    const Value end = ((window + 1) * cells + (windows - 1)) / windows;
    inside = (cell >= start) & (cell < end);
    length = end - start;
  }

  Value spread(Value x) const {
    return broadcast_in_dim(x, dims, other_axes(x.rank() + 1, {axis}));
  }

  int64_t axis;
  Dims dims;
  Value inside, length;
};

// Averages the last axes down to `sizes`, or spreads a gradient back up to them.
Value adaptive_average(Value input, const Dims& sizes, bool backward) {
  require(product(sizes) > 0, "expected positive sizes");
  const int64_t first = Pooling{sizes.size()}.first_axis(real_float(input).dims());
  Value x = widen(input);
  for (int64_t axis = first; axis < x.rank(); ++axis) {
    const AdaptiveAxis windows(x, axis, sizes[axis - first], backward);
    x = reduce_sum(
        select(windows.inside, windows.spread(x) / convert(windows.length, x.dtype()), 0),
        {axis + 1});
  }
  return convert(x, input.dtype());
}

template <size_t kAxes>
Value adaptive_avg_pool(Value x, const Dims& sizes) {
  require(sizes.size() == kAxes, "expected ", kAxes, " output sizes");
  return adaptive_average(x, sizes, false);
}
LOWER("_adaptive_avg_pool2d", adaptive_avg_pool<2>, Strides::Channels);
LOWER("_adaptive_avg_pool3d", adaptive_avg_pool<3>);

template <int64_t kAxes>
Value adaptive_avg_pool_backward(Value grad, const Type& input) {
  return adaptive_average(grad, take(input.dims, range(input.rank() - kAxes, input.rank())), true);
}
LOWER("_adaptive_avg_pool2d_backward", adaptive_avg_pool_backward<2>, Strides::Channels);
LOWER("_adaptive_avg_pool3d_backward", adaptive_avg_pool_backward<3>);

LOWER("adaptive_max_pool2d adaptive_max_pool3d", [](Value x, const Dims& sizes) {
  const int64_t first = Pooling{sizes.size()}.first_axis(real_float(x).dims());
  Values best{x, plane_positions(x, first)};
  const Values inits = extreme_inits(best[0], best[1]);
  for (int64_t axis = first; axis < x.rank(); ++axis) {
    const AdaptiveAxis windows(best[0], axis, sizes[axis - first], false);
    for (size_t i = 0; i < best.size(); ++i)
      best[i] = select(windows.inside, windows.spread(best[i]), inits[i]);
    best = reduce(best, inits, {axis + 1}, extreme_with_position(true));
  }
  return best;
});

}  // namespace
}  // namespace torch_tpu::ops
