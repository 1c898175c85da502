// Convolutions of any rank, plain and transposed, and their gradients.
#include <algorithm>

#include "ops/spatial/few_channels.h"

namespace torch_tpu::ops {
namespace {

Dims spatial(Value x) { return take(x.dims(), range(2, x.rank())); }

// The three products of a plain convolution. A transposed one is its gradient for the input.
class Convolution {
 public:
  Convolution(const Target& target, Value weight, const Dims& stride, const Dims& padding,
              const Dims& dilation, int64_t groups, Precision precision)
      : target_(target),
        kernel_(spatial(weight)),
        stride_(expand_param(stride, kernel_.size())),
        padding_(expand_param(padding, kernel_.size())),
        dilation_(expand_param(dilation, kernel_.size())),
        groups_(groups),
        precision_(precision_for(weight.dtype(), precision)),
        plain_(range(weight.rank())),
        swapped_(concat({1, 0}, range(2, weight.rank()))) {
    accept_only(is_float(weight.dtype()) || weight.dtype() == DType::I64, "not implemented for ",
                weight.dtype());
    require(weight.rank() > 2 && weight.numel() > 0 && groups > 0 && weight.size(0) % groups == 0,
            "bad weight or groups");
    for (size_t i = 0; i < kernel_.size(); ++i) {
      require(stride_[i] > 0 && padding_[i] >= 0 && dilation_[i] > 0, "bad window");
    }
  }

  Dims output_size(const Dims& input) const {
    return each_axis([&](size_t i) {
      const int64_t room = input.at(i) + (2 * padding_[i]) - extent(i);
      require(room >= 0 && input[i] > 0, "Kernel size can't be greater than actual input size");
      return (room / stride_[i]) + 1;
    });
  }

  Dims input_size(const Dims& output, const Dims& extra) const {
    return each_axis([&](size_t i) {
      const int64_t size = covered(i, output.at(i)) - (2 * padding_[i]) + extra[i];
      require(size > 0 && extra[i] >= 0 && extra[i] < std::max(stride_[i], dilation_[i]),
              "bad output padding or size");
      return size;
    });
  }

  Value forward(Value x, Value weight, const Dims& output) const {
    const Window window{.strides = stride_,
                        .low = padding_,
                        .high = trailing_padding(spatial(x), output),
                        .dilations = dilation_};
    return slide(x, weight, plain_, window);
  }

  Value input_gradient(Value grad, Value weight, const Dims& input) const {
    const Dims low = each_axis([&](size_t i) { return extent(i) - 1 - padding_[i]; });
    const Dims high = each_axis([&](size_t i) {
      return input[i] + padding_[i] - 1 - ((grad.dims().at(i + 2) - 1) * stride_[i]);
    });
    if (groups_ > 1) {
      const int64_t outputs = weight.size(0) / groups_;
      const int64_t inputs = weight.size(1);
      weight = transpose(reshape(weight, concat({groups_, outputs, inputs}, kernel_)),
                         concat({1, 0}, range(2, weight.rank() + 1)));
      weight = reshape(weight, concat({outputs, groups_ * inputs}, kernel_));
    }
    return slide(grad, reverse(weight, range(2, weight.rank())), swapped_,
                 {.low = low, .high = high, .base_dilations = stride_, .dilations = dilation_});
  }

  Value weight_gradient(Value x, Value grad) const {
    const Window window{.strides = dilation_,
                        .low = padding_,
                        .high = trailing_padding(spatial(x), spatial(grad)),
                        .dilations = stride_};
    return compilable_convolution(target_, x, grad,
                                  {{swapped_, swapped_, swapped_}, window, 1, groups_}, precision_);
  }

 private:
  Value slide(Value x, Value weight, const Dims& weight_layout, Window window) const {
    if (is_integer(x.dtype())) return slide_integers(x, transpose(weight, weight_layout), window);
    // XLA swaps the operands when the image is smaller than the kernel, which is ten times slower
    // with Eigen. A padded image is not.
    if (target_.uses_eigen && product(spatial(x)) < product(kernel_)) {
      Dims gaps = window.completed(kernel_.size()).base_dilations;
      for (int64_t& gap : gaps) --gap;
      x = optimization_barrier({pad(x, 0, concat({0, 0}, window.low), concat({0, 0}, window.high),
                                    concat({0, 0}, gaps))})[0];
      window = {.strides = window.strides, .dilations = window.dilations};
    }
    return compilable_convolution(
        target_, x, weight, {{plain_, weight_layout, plain_}, window, groups_, 1}, precision_);
  }

  // libtpu has no 64-bit integer convolution, so each output's patch is gathered and summed.
  Value slide_integers(Value x, Value weight, const Window& given) const {
    require(x.dtype() == weight.dtype() && x.size(1) == weight.size(1) * groups_, "bad weight");
    const Window window = given.completed(kernel_.size());
    const Dims gaps = each_axis([&](size_t i) { return window.base_dilations[i] - 1; });
    x = pad(x, 0, concat({0, 0}, window.low), concat({0, 0}, window.high), concat({0, 0}, gaps));
    const Dims outputs = each_axis(
        [&](size_t i) { return ((x.dims()[i + 2] - extent(i)) / window.strides[i]) + 1; });
    const Type grid{DType::I32, concat(kernel_, outputs)};
    const auto axes = std::ssize(kernel_);
    Values places;
    for (int64_t i = 0; i < axes; ++i) {
      places.push_back(as_coordinates(iota(x.builder(), grid, i) * dilation_[i] +
                                      iota(x.builder(), grid, axes + i) * window.strides[i]));
    }
    const Value patches =
        gather(x, concatenate(places, 2 * axes), {.indexed = range(2, x.rank()), .window = {0, 1}});
    // [image, group, output feature, term, position]
    const Dims dims{x.size(0), groups_, weight.size(0) / groups_, weight.numel() / weight.size(0),
                    product(outputs)};
    const auto spread = [&](Value each, const Dims& own) {
      return broadcast_in_dim(reshape(each, take(dims, own)), dims, own);
    };
    return reshape(reduce_sum(spread(patches, {0, 1, 3, 4}) * spread(weight, {1, 2, 3}), {3}),
                   concat({x.size(0), weight.size(0)}, outputs));
  }

  Dims each_axis(const std::function<int64_t(size_t)>& at) const {
    Dims values;
    for (size_t i = 0; i < kernel_.size(); ++i) values.push_back(at(i));
    return values;
  }

  int64_t extent(size_t i) const { return ((kernel_[i] - 1) * dilation_[i]) + 1; }
  int64_t covered(size_t i, int64_t windows) const {
    return ((windows - 1) * stride_[i]) + extent(i);
  }

  Dims trailing_padding(const Dims& input, const Dims& output) const {
    return each_axis(
        [&](size_t i) { return covered(i, output.at(i)) - input.at(i) - padding_[i]; });
  }

  const Target& target_;
  Dims kernel_, stride_, padding_, dilation_;
  int64_t groups_;
  Precision precision_;
  Dims plain_, swapped_;
};

Value convolve(Op& op, Precision precision, Value x, Value weight, std::optional<Value> bias,
               const Dims& stride, const Dims& padding, const Dims& dilation, bool transposed,
               const Dims& output_padding, int64_t groups) {
  require(x.rank() == weight.rank(), "the input and the weight differ in rank");
  const Convolution conv(op.target(), weight, stride, padding, dilation, groups, precision);
  Value y =
      transposed
          ? conv.input_gradient(
                x, weight, conv.input_size(spatial(x), expand_param(output_padding, x.rank() - 2)))
          : conv.forward(x, weight, conv.output_size(spatial(x)));
  if (bias) {
    require(bias->type() == Type{x.dtype(), {y.size(1)}}, "bad bias");
    y = y + along(widen(*bias), y, 1);
  } else if (in_one_pass(op, x.dtype(), precision)) {
    op.builder().annotate(y, kOnePassConvolution, {y});
  }
  return convert(y, x.dtype());
}
LOWER("convolution", convolve, Strides::Channels);

Values convolve_backward(Op& op, Precision precision, Value grad, Value x, Value weight,
                         const std::optional<Dims>& /*bias_sizes*/, const Dims& stride,
                         const Dims& padding, const Dims& dilation, bool transposed,
                         const Dims& /*output_padding*/, int64_t groups, const Dims& wanted) {
  const Convolution conv(op.target(), weight, stride, padding, dilation, groups, precision);
  Values results(3);
  if (wanted[0] != 0) {
    results[0] = transposed ? conv.forward(grad, weight, spatial(x))
                            : conv.input_gradient(grad, weight, spatial(x));
  }
  if (wanted[1] != 0) {
    results[1] = transposed ? conv.weight_gradient(grad, x) : conv.weight_gradient(x, grad);
  }
  if (wanted[2] != 0) results[2] = reduce_sum(widen(grad), other_axes(grad.rank(), {1}));
  for (Value& result : results) {
    if (result) result = convert(result, x.dtype());
  }
  return results;
}
LOWER("convolution_backward", convolve_backward, Strides::Channels);

}  // namespace
}  // namespace torch_tpu::ops
