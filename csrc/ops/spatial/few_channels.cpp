#include "ops/spatial/few_channels.h"

#include <algorithm>

namespace torch_tpu::ops {
namespace {

Value convolve(Value input, Value kernel, const ConvolutionPlan& plan, Precision precision) {
  return convolution(input, kernel, plan.layout, plan.window, plan.feature_groups,
                     plan.batch_groups, precision, widened(input.dtype()));
}

// For each group. In a weight's gradient the batch axis, which then follows the feature axis, holds
// the layer's input channels.
struct Channels {
  Channels(Value input, Value kernel, const ConvolutionPlan& plan)
      : summed(kernel.size(plan.layout.kernel[1])),
        outputs(kernel.size(plan.layout.kernel[0]) / (plan.feature_groups * plan.batch_groups)),
        batch(input.size(plan.layout.input[0]) / plan.batch_groups),
        batch_counts(plan.layout.input[0] > plan.layout.input[1]) {}

  int64_t fewest() const { return std::min({summed, outputs, batch_counts ? batch : summed}); }

  int64_t summed, outputs, batch;
  bool batch_counts;
};

// A value as a sum of bfloat16 parts, the largest first.
struct Split {
  Split(Value value, int count) {
    const Value x = widen(value);
    // An infinity times another value's small parts would make NaN, so it meets only the largest.
    const Value finite = abs(x) < kInfinity;
    const double largest = largest_finite(DType::BF16);
    Value rest = select(finite, x, 0);
    for (int i = 0; i < count; ++i) {
      parts.push_back(convert(i == 0 ? clamp(-largest, rest, largest) : rest, DType::BF16));
      rest = rest - widen(parts.back());
    }
    leading = select(finite, parts[0], convert(x, DType::BF16));
  }

  Values parts;
  Value leading;
};

// The products that a TPU's three or six passes are.
Value in_passes(Value input, Value kernel, const ConvolutionPlan& plan, Precision precision,
                bool side_by_side) {
  const int count = precision == Precision::Highest ? 3 : 2;
  const Split x(input, count);
  const Split w(kernel, count);
  Values inputs;
  Values kernels;
  for (int order = count - 1; order >= 0; --order) {  // the smallest terms are added first
    for (int i = 0; i <= order; ++i) {
      inputs.push_back(order == 0 ? x.leading : x.parts[i]);
      kernels.push_back(order == 0 ? w.leading : w.parts[order - i]);
    }
  }
  if (side_by_side) {
    return convolve(concatenate(inputs, plan.layout.input[1]),
                    concatenate(kernels, plan.layout.kernel[1]), plan, Precision::Default);
  }
  Value sum;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Value pass = convolve(inputs[i], kernels[i], plan, Precision::Default);
    sum = sum ? sum + pass : pass;
  }
  return sum;
}

// Gives each of the `groups` along `axis` `size` elements, by adding zeros or dropping its last.
Value resized_groups(Value x, int64_t axis, int64_t groups, int64_t size) {
  const int64_t before = x.size(axis) / groups;
  if (before == size) return x;
  Dims apart = x.dims();
  apart[axis] = before;
  apart.insert(apart.begin() + axis, groups);
  Dims together = x.dims();
  together[axis] = groups * size;
  return reshape(pad_in_dim(reshape(x, apart), 0, axis + 1, 0, size - before), together);
}

Value with_more_channels(Value input, Value kernel, const ConvolutionPlan& plan,
                         Precision precision, int64_t fewest) {
  const Channels real(input, kernel, plan);
  const ConvolutionLayout& axes = plan.layout;
  const int64_t groups = plan.feature_groups * plan.batch_groups;
  const int64_t summed = std::max(real.summed, fewest);
  input = resized_groups(input, axes.input[1], plan.feature_groups, summed);
  if (real.batch_counts)
    input = resized_groups(input, axes.input[0], plan.batch_groups, std::max(real.batch, fewest));
  kernel = resized_groups(resized_groups(kernel, axes.kernel[1], 1, summed), axes.kernel[0], groups,
                          std::max(real.outputs, fewest));
  // The barriers keep XLA from taking the padding out again.
  const Values padded = optimization_barrier({input, kernel});
  const Value y = optimization_barrier({convolve(padded[0], padded[1], plan, precision)})[0];
  return resized_groups(resized_groups(y, axes.output[0], 1, real.batch), axes.output[1], groups,
                        real.outputs);
}

}  // namespace

Value compilable_convolution(const Target& target, Value input, Value kernel,
                             const ConvolutionPlan& plan, Precision precision) {
  // This checks the operands, and is left out of the program if it is not used.
  const Value plain = convolve(input, kernel, plan, precision);
  const Channels channels(input, kernel, plan);
  const int64_t fewest = target.fewest_precise_channels;
  if (precision == Precision::Default || channels.fewest() >= fewest ||
      plain.builder().made_by(plain, "stablehlo.convolution") == nullptr) {
    return plain;
  }
  // Padding would make a depthwise layer 64 times the work, so only float64 takes it.
  if (input.dtype() == DType::F64)
    return with_more_channels(input, kernel, plan, precision, fewest);
  // The passes over a few channels fit one tile of the matrix unit together.
  return in_passes(input, kernel, plan, precision,
                   channels.summed < fewest && plan.feature_groups == 1);
}

}  // namespace torch_tpu::ops
