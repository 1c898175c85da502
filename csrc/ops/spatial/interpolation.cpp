// Resizing by interpolation, an axis at a time. The positions and weights are worked out on the
// host, where rounding cannot move a sample to another pixel than the CPU's kernel picks.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

// The last three are antialiased, and reach one, two and three pixels to each side.
enum class Filter : uint8_t {
  Nearest,
  NearestExact,
  Linear,
  Cubic,
  SmoothLinear,
  SmoothCubic,
  Lanczos
};

using Scale = std::optional<double>;

// Keys' cubic convolution kernel.
double cubic(double distance, double a) {
  const double d = std::abs(distance);
  if (d <= 1) return (((a + 2) * d - (a + 3)) * d * d) + 1;
  return d < 2 ? (((d - 5) * d + 8) * d - 4) * a : 0;
}

double smooth_weight(Filter filter, double distance) {
  if (filter == Filter::SmoothLinear) return std::max(1 - std::abs(distance), 0.0);
  if (filter == Filter::SmoothCubic) return cubic(distance, -0.5);
  const auto sinc = [](double x) {
    return x == 0 ? 1 : std::sin(std::numbers::pi * x) / (std::numbers::pi * x);
  };
  return std::abs(distance) < 3 ? sinc(distance) * sinc(distance / 3) : 0;
}

// For each output along one axis, the same number of inputs, and their weights.
class Taps {
 public:
  Taps(Filter filter, DType dtype, int64_t inputs, int64_t outputs, bool align_corners, Scale given)
      : inputs_(inputs), outputs_(outputs) {
    if (dtype != DType::F32 && filter > Filter::NearestExact) {
      place<double>(filter, align_corners, given);
    } else {
      place<float>(filter, align_corners, given);
    }
  }

  Value resample(Value x, int64_t axis) const {
    if (repeats())
      return reshape(broadcast_in_dim(x, spread(x, axis), other_axes(x.rank() + 1, {axis + 1})),
                     resized(x, axis, outputs_));
    const Value picked = gather(x, coordinates(x), slices_along(axis, x.rank(), 2));
    if (weights_.empty()) return reshape(picked, resized(x, axis, outputs_));
    // A window that is shorter than the others must not turn an infinity into NaN.
    const Value weights = factors(picked, axis);
    return reduce_sum(ragged_ ? select(eq(weights, 0), 0, picked * weights) : picked * weights,
                      {axis + 1});
  }

  // As the CPU's: each pixel has one weight of 16 bits, and each axis is rounded to bytes.
  Value resample_bytes(Value x, int64_t axis) {
    if (inputs_ == outputs_) return x;
    const int64_t width = shape()[1];
    double largest = std::ranges::max(weights_);
    for (size_t i = 1; i < weights_.size(); ++i) {
      if (i % width == 0 || positions_[i] != positions_[i - 1]) continue;
      weights_[i] += std::exchange(weights_[i - 1], 0);
      largest = std::max(largest, weights_[i]);
    }
    int bits = 0;
    while (bits < 22 && std::round(std::ldexp(largest, bits + 1)) <= INT16_MAX) ++bits;
    for (double& weight : weights_) weight = std::round(std::ldexp(weight, bits));
    const Value sums = resample(convert(x, DType::I32), axis) + (1 << (bits - 1));
    return convert(clamp(0, shift_right_arithmetic(sums, bits), UINT8_MAX), DType::U8);
  }

  Value backward(Value grad, int64_t axis) const {
    if (repeats()) return reduce_sum(reshape(grad, spread(grad, axis)), {axis + 1});
    const Value at = coordinates(grad);
    Dims dims = grad.dims();
    dims.insert(dims.begin() + axis + 1, at.size(1));
    Value shares = broadcast_in_dim(grad, dims, other_axes(grad.rank() + 1, {axis + 1}));
    if (!weights_.empty()) shares = shares * factors(shares, axis);
    return scatter(full(grad.builder(), {grad.dtype(), resized(grad, axis, inputs_)}, 0), at,
                   shares, slices_along(axis, grad.rank(), 2), plus);
  }

 private:
  template <typename Real>
  void place(Filter filter, bool align_corners, Scale given) {
    Real step = given.value_or(0) > 0 ? static_cast<Real>(1 / given.value_or(1))
                                      : static_cast<Real>(inputs_) / static_cast<Real>(outputs_);
    if (align_corners)
      step = outputs_ > 1 ? static_cast<Real>(inputs_ - 1) / static_cast<Real>(outputs_ - 1) : 0;
    for (int64_t i = 0; i < outputs_; ++i) {
      const Real corner = step * static_cast<Real>(i);
      const auto centre = static_cast<Real>(step * (static_cast<double>(i) + 0.5));
      const Real source =
          align_corners ? corner : static_cast<Real>((step * (static_cast<double>(i) + 0.5)) - 0.5);
      if (filter == Filter::Nearest) {
        // The CPU ignores a given scale for these two ratios.
        const bool plain = outputs_ == inputs_ || outputs_ == 2 * inputs_;
        add(std::floor(plain ? static_cast<double>(i * inputs_) / static_cast<double>(outputs_)
                             : corner));
      } else if (filter == Filter::NearestExact) {
        add(std::floor(centre));
      } else if (filter == Filter::Linear) {
        add_linear(outputs_ == inputs_ ? static_cast<double>(i) : std::max<double>(source, 0));
      } else if (filter == Filter::Cubic) {
        add_cubic(source);
      } else {
        add_smooth(centre, std::max<double>(step, 1), filter);
      }
    }
  }

  void add(double position) {
    positions_.push_back(std::clamp<double>(position, 0, static_cast<double>(inputs_ - 1)));
  }

  void add(double position, double weight) {
    add(position);
    weights_.push_back(weight);
  }

  // The pixel at or before `source`, and how far past it that is.
  std::pair<double, double> split(double source) const {
    const double pixel = std::min(std::floor(source), static_cast<double>(inputs_ - 1));
    return {pixel, std::min(source - pixel, 1.0)};
  }

  void add_linear(double source) {
    const auto [pixel, past] = split(source);
    add(pixel, 1 - past);
    add(pixel + 1, past);
  }

  void add_cubic(double source) {
    const auto [pixel, past] = split(source);
    for (int k = -1; k <= 2; ++k) add(pixel + k, cubic(past - k, -0.75));
  }

  // Antialiased: when shrinking, the filter is stretched over all that an output covers.
  void add_smooth(double centre, double stretch, Filter filter) {
    ragged_ = true;
    const double reach = (static_cast<int>(filter) - static_cast<int>(Filter::Cubic)) * stretch;
    const double first = std::max(std::trunc(centre - reach + 0.5), 0.0);
    const auto width = (2 * static_cast<int64_t>(std::ceil(reach))) + 1;
    double total = 0;
    for (int64_t k = 0; k < width; ++k) {
      const double pixel = first + static_cast<double>(k);
      const double distance = (pixel + 0.5 - centre) / stretch;
      const double weight = smooth_weight(filter, distance);
      add(pixel, pixel < static_cast<double>(inputs_) ? weight : 0);
      total += weights_.back();
    }
    if (total != 0)
      std::for_each(weights_.end() - width, weights_.end(),
                    [&](double& weight) { weight /= total; });
  }

  // Whether each input simply appears the same number of times, which needs no gather.
  bool repeats() const {
    if (!weights_.empty() || outputs_ % inputs_ != 0) return false;
    return std::ranges::all_of(range(outputs_), [&](int64_t i) {
      return static_cast<int64_t>(positions_[i]) == i / (outputs_ / inputs_);
    });
  }

  Dims spread(Value x, int64_t axis) const {
    Dims dims = resized(x, axis, inputs_);
    dims.insert(dims.begin() + axis + 1, outputs_ / inputs_);
    return dims;
  }

  static Dims resized(Value x, int64_t axis, int64_t size) {
    Dims dims = x.dims();
    dims[axis] = size;
    return dims;
  }

  Dims shape() const { return {outputs_, std::ssize(positions_) / outputs_}; }
  Value coordinates(Value x) const {
    return as_coordinates(reshape(table(x.builder(), index_type(inputs_), positions_), shape()));
  }
  Value factors(Value like, int64_t axis) const {
    return broadcast_in_dim(reshape(table(like.builder(), like.dtype(), weights_), shape()),
                            like.dims(), {axis, axis + 1});
  }

  int64_t inputs_, outputs_;
  std::vector<double> positions_, weights_;
  bool ragged_ = false;
};

// `scales` has one for each spatial axis. The op's result gives the other sizes.
Value resize(const Op& op, Value input, Filter filter, bool backward, bool align_corners,
             const std::vector<Scale>& scales) {
  const bool blends_bytes = input.dtype() == DType::U8 && filter > Filter::NearestExact;
  accept_only(blends_bytes ? input.rank() == 4 && !backward
                           : is_float(input.dtype()) || input.dtype() == DType::U8,
              "not implemented for ", input.dtype());
  Value x = widen(input);
  for (int64_t axis = x.rank() - 1; axis >= 2; --axis) {
    const int64_t here = x.size(axis);
    const int64_t there = op.result().dims[axis];
    Taps taps(filter, x.dtype(), backward ? there : here, backward ? here : there, align_corners,
              scales.at(axis - 2));
    x = backward       ? taps.backward(x, axis)
        : blends_bytes ? taps.resample_bytes(x, axis)
                       : taps.resample(x, axis);
  }
  return x;
}

template <Filter kFilter, typename... Scales>
Value nearest(Op& op, Value x, const Dims& /*output*/, Scales... scales) {
  return resize(op, x, kFilter, false, false, {scales...});
}

template <Filter kFilter, typename... Scales>
Value nearest_backward(Op& op, Value grad, const Dims& /*output*/, const Dims& /*input*/,
                       Scales... scales) {
  return resize(op, grad, kFilter, true, false, {scales...});
}

template <Filter kFilter, typename... Scales>
Value blend(Op& op, Value x, const Dims& /*output*/, bool align_corners, Scales... scales) {
  return resize(op, x, kFilter, false, align_corners, {scales...});
}

template <Filter kFilter, typename... Scales>
Value blend_backward(Op& op, Value grad, const Dims& /*output*/, const Dims& /*input*/,
                     bool align_corners, Scales... scales) {
  return resize(op, grad, kFilter, true, align_corners, {scales...});
}

template <Filter kFilter, typename... Scales>
bool define_resize(const std::string& name) {
  if constexpr (kFilter <= Filter::NearestExact) {
    return detail::define_lowering(name, &nearest<kFilter, Scales...>) &&
           detail::define_lowering(name + "_backward", &nearest_backward<kFilter, Scales...>);
  } else {
    return detail::define_lowering(name, &blend<kFilter, Scales...>) &&
           detail::define_lowering(name + "_backward", &blend_backward<kFilter, Scales...>);
  }
}

TORCH_TPU_AT_LOAD = define_resize<Filter::Nearest, Scale>("upsample_nearest1d");
TORCH_TPU_AT_LOAD = define_resize<Filter::Nearest, Scale, Scale>("upsample_nearest2d");
TORCH_TPU_AT_LOAD = define_resize<Filter::Nearest, Scale, Scale, Scale>("upsample_nearest3d");
TORCH_TPU_AT_LOAD = define_resize<Filter::NearestExact, Scale>("_upsample_nearest_exact1d");
TORCH_TPU_AT_LOAD = define_resize<Filter::NearestExact, Scale, Scale>("_upsample_nearest_exact2d");
TORCH_TPU_AT_LOAD =
    define_resize<Filter::NearestExact, Scale, Scale, Scale>("_upsample_nearest_exact3d");
TORCH_TPU_AT_LOAD = define_resize<Filter::Linear, Scale>("upsample_linear1d");
TORCH_TPU_AT_LOAD = define_resize<Filter::Linear, Scale, Scale>("upsample_bilinear2d");
TORCH_TPU_AT_LOAD = define_resize<Filter::Linear, Scale, Scale, Scale>("upsample_trilinear3d");
TORCH_TPU_AT_LOAD = define_resize<Filter::Cubic, Scale, Scale>("upsample_bicubic2d");
TORCH_TPU_AT_LOAD = define_resize<Filter::SmoothLinear, Scale, Scale>("_upsample_bilinear2d_aa");
TORCH_TPU_AT_LOAD = define_resize<Filter::SmoothCubic, Scale, Scale>("_upsample_bicubic2d_aa");
TORCH_TPU_AT_LOAD = define_resize<Filter::Lanczos, Scale, Scale>("_upsample_lanczos2d_aa");

}  // namespace
}  // namespace torch_tpu::ops
