// Sampling images and volumes at the points of a grid, and the gradients.
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

// at::native::detail::GridSamplerInterpolation and GridSamplerPadding
constexpr int64_t kLinear = 0;
constexpr int64_t kNearest = 1;
constexpr int64_t kBicubic = 2;
constexpr int64_t kZeros = 0;
constexpr int64_t kReflection = 2;

// A function of a grid's coordinate, and its derivative.
struct Sloped {
  Value value, slope;
};

// The pixels that each point takes along one axis: [tap, point].
struct AxisTaps {
  Value pixels;
  Sloped weights;
};

// [batch, channel, ...] as a row of channels for each place in the whole batch.
Value as_rows(Value x) {
  return reshape(move_axis(widen(x), 1, x.rank() - 1),
                 {count(x, other_axes(x.rank(), {1})), x.size(1)});
}

Value from_rows(Value rows, const Type& type) {
  const Dims dims = take(type.dims, concat(other_axes(type.rank(), {1}), {1}));
  return convert(move_axis(reshape(rows, dims), type.rank() - 1, 1), type.dtype);
}

// A point's taps are one axis, which comes first. Short last axes would be padded to tiles, and
// libtpu would take a minute to compile their reshapes.
class Sampler {
 public:
  Sampler(Value input, Value grid, int64_t mode, int64_t padding, bool align_corners)
      : mode_(mode), padding_(padding), align_corners_(align_corners) {
    const int64_t axes = input.rank() - 2;
    require(real_float(input).dtype() == grid.dtype() && grid.rank() == input.rank() &&
                grid.size(0) == input.size(0) && grid.size(-1) == axes &&
                count(input, range(2, input.rank())) > 0 && (mode != kBicubic || axes == 2),
            "the grid does not match the input");
    const int64_t each = count(grid, range(1, axes + 1));
    const int64_t points = grid.size(0) * each;
    const Value coordinates = transpose(reshape(widen(grid), {points, axes}), {1, 0});
    const DType index = index_type(input.numel());
    const int64_t span = taps_along_axis();
    Value tap = iota(grid.builder(), {DType::I32, {product(Dims(axes, span)), 1}}, 0);
    places_ = iota(grid.builder(), {index, {points}}, 0) / std::max<int64_t>(each, 1) *
              count(input, range(2, input.rank()));
    // The grid's coordinates run from the last axis backwards.
    int64_t stride = 1;
    for (int64_t i = 0; i < axes; ++i) {
      const int64_t size = input.size(-1 - i);
      const Value coordinate = slice_in_dim(coordinates, 0, i, i + 1);
      const auto [pixels, weights] =
          taps_of(coordinate, convert(remainder(tap, span), coordinate.dtype()), size);
      const Value within = (pixels >= 0) & (pixels <= size - 1);
      inside_ = i == 0 ? within : inside_ & within;
      places_ = places_ + select(within, convert(pixels, index) * stride, 0);
      weights_.push_back(weights);
      tap = tap / span;
      stride *= size;
    }
    pixels_ = as_rows(input);
  }

  // [point, channel], or its derivative by the grid's coordinate number `derived`.
  Value sample(int64_t derived = -1) const {
    return reduce_sum(weigh(gather(pixels_, as_coordinates(places_), rows_), derived), {0});
  }

  // The gradient for [pixel, channel], from that for `sample`.
  Value spread(Value grad) const {
    return scatter(full_like(pixels_, 0), as_coordinates(places_), weigh(grad, -1), rows_, plus);
  }

 private:
  int64_t taps_along_axis() const {
    if (mode_ == kNearest) return 1;
    return mode_ == kLinear ? 2 : 4;
  }

  Value weigh(Value taps, int64_t derived) const {
    Value weight = scalar_like(taps, 1);
    for (int64_t i = 0; i < std::ssize(weights_); ++i)
      weight = weight * (i == derived ? weights_[i].slope : weights_[i].value);
    return select(as_coordinates(inside_), taps * as_coordinates(weight), 0);
  }

  Sloped padded(Sloped at, int64_t size) const {
    if (padding_ == kZeros) return at;
    if (padding_ == kReflection) {
      const double low = align_corners_ ? 0 : -0.5;
      const int64_t span = align_corners_ ? size - 1 : size;
      const Value distance = remainder(abs(at.value - low), 2 * span);
      const Value back = distance >= span;
      at = {
          span == 0 ? full_like(distance, 0) : select(back, (2 * span) - distance, distance) + low,
          select(ne(back, at.value < low), -at.slope, at.slope)};
    }
    return {clamp(0, at.value, size - 1),
            select((at.value <= 0) | (at.value >= size - 1), 0, at.slope)};
  }

  AxisTaps taps_of(Value coordinate, Value steps, int64_t size) const {
    const double scale = static_cast<double>(align_corners_ ? size - 1 : size) / 2;
    Sloped at{(coordinate + 1) * scale - (align_corners_ ? 0 : 0.5), full_like(coordinate, scale)};
    if (mode_ != kBicubic) at = padded(at, size);
    if (mode_ == kNearest)
      return {round_nearest_even(at.value), {full_like(coordinate, 1), full_like(coordinate, 0)}};

    const Value pixels = floor(at.value) + (mode_ == kLinear ? steps : steps - 1);
    const Value d = abs(at.value - pixels);
    const Value growth = select(pixels > at.value, -at.slope, at.slope);  // of d
    if (mode_ == kLinear) return {pixels, {1 - d, -growth}};
    constexpr double kA = -0.75;  // in Keys' cubic convolution kernel
    const Value near = (steps > 0) & (steps < 3);
    return {padded({pixels, at.slope}, size).value,
            {select(near, ((kA + 2) * d - (kA + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * kA),
             growth *
                 select(near, (3 * (kA + 2) * d - 2 * (kA + 3)) * d, ((3 * d - 10) * d + 8) * kA)}};
  }

  int64_t mode_, padding_;
  bool align_corners_;
  Value pixels_;           // [pixel, channel]
  Value places_, inside_;  // [tap, point]
  std::vector<Sloped> weights_;
  Addressing rows_ = slices_along(0, 2, 2);
};

LOWER("grid_sampler_2d grid_sampler_3d",
      [](Value x, Value grid, int64_t mode, int64_t padding, bool align_corners) {
        const Value samples = Sampler(x, grid, mode, padding, align_corners).sample();
        const Dims places = take(grid.dims(), range(1, grid.rank() - 1));
        return from_rows(samples, {x.dtype(), concat({x.size(0), x.size(1)}, places)});
      });

Values grid_sample_backward(Value grad_output, Value x, Value grid, int64_t mode, int64_t padding,
                            bool align_corners, const Dims& wanted) {
  const Sampler sampler(x, grid, mode, padding, align_corners);
  const Value grad = as_rows(grad_output);
  Values for_grid;
  for (int64_t i = 0; i < grid.size(-1); ++i)
    for_grid.push_back(as_coordinates(reduce_sum(grad * sampler.sample(i), {1})));
  return {wanted[0] != 0 ? from_rows(sampler.spread(grad), x.type()) : Value{},
          convert(reshape(concatenate(for_grid, 1), grid.dims()), grid.dtype())};
}
LOWER("grid_sampler_2d_backward grid_sampler_3d_backward", grid_sample_backward);

}  // namespace
}  // namespace torch_tpu::ops
