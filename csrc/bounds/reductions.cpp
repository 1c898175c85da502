// The rewriter's rules for instructions that combine or compare elements along an axis.
#include <algorithm>

#include "base/error.h"
#include "bounds/rewriter.h"
#include "ops/common.h"
#include "ops/kernels.h"

namespace torch_tpu::bounds {
namespace {

// The high padding with which `window` fits `count` times along axis `i`, of `size`.
int64_t high_for(const hlo::Window& window, size_t i, int64_t size, int64_t count) {
  const auto extent = [](int64_t n, int64_t dilation) { return ((n - 1) * dilation) + 1; };
  return ((count - 1) * window.strides[i]) + extent(window.sizes[i], window.dilations[i]) -
         extent(size, window.base_dilations[i]) - window.low[i];
}

hlo::Window window_of(const Instruction& instruction) {
  const std::vector<Dims>& lists = instruction.lists;
  return hlo::Window{.strides = lists[0], .base_dilations = lists[1], .dilations = lists[2]}
      .completed(lists[0].size());
}

}  // namespace

Value Rewriter::filled(Value exact, const Dims& axes, const Term& fill) const {
  Value x = values_[exact.id()];
  for (int64_t axis : axes) x = axes_.fill_padding(x, axis, layout(exact, axis), fill);
  return x;
}

Value Rewriter::compacted(Value exact, const Dims& axes, const Term& fill) const {
  Value x = values_[exact.id()];
  for (int64_t axis : axes) {
    const Layout& along = layout(exact, axis);
    if (is_fixed(along)) continue;
    x = axes_.compact(x, axis, along);
    x = select(
        ops::along(hlo::iota(x.builder(), {DType::I32, {x.size(axis)}}, 0) < axes_.length(along), x,
                   axis),
        x, fill);
  }
  return x;
}

Value Rewriter::spread(Value x, const Dims& axes, Value exact) const {
  for (int64_t axis : axes) x = axes_.spread(x, axis, layout(exact, axis));
  return x;
}

// StableHLO may use an initial value any number of times, so it is neutral.
Values Rewriter::reduce(const Instruction& instruction) {
  Values given = operands(instruction);
  const size_t count = given.size() / 2;
  for (size_t i = 0; i < count; ++i) {
    given[i] = filled(instruction.operands[i], instruction.axes, given[count + i]);
  }
  return copy(instruction, given);
}

// Both sides are filled, since 0 times NaN is NaN.
Values Rewriter::dot_general(const Instruction& instruction) {
  return copy(instruction, {filled(instruction.operands[0], instruction.lists[0], 0),
                            filled(instruction.operands[1], instruction.lists[1], 0)});
}

Values Rewriter::convolution(const Instruction& instruction) {
  const hlo::ConvolutionLayout roles{instruction.lists[3], instruction.lists[4],
                                     instruction.lists[5]};
  const int64_t feature_groups = instruction.lists[6][0];
  const int64_t batch_groups = instruction.lists[6][1];
  const Value input = instruction.operands[0];
  const Value kernel = instruction.operands[1];
  const Value result = instruction.results[0];
  require((feature_groups == 1 || is_fixed(layout(input, roles.input[1]))) &&
              (batch_groups == 1 || is_fixed(layout(input, roles.input[0]))) &&
              (feature_groups * batch_groups == 1 || is_fixed(layout(kernel, roles.kernel[0]))),
          "groups take no bounds");
  const auto spatial = [](const Dims& axes) { return Dims(axes.begin() + 2, axes.end()); };
  const auto operand = [&](Value exact, const Dims& axes) {
    return axes_.fill_padding(compacted(exact, spatial(axes), 0), axes[1], layout(exact, axes[1]),
                              0);
  };
  const Value x = operand(input, roles.input);
  const Value weights = operand(kernel, roles.kernel);
  hlo::Window window = window_of(instruction);
  for (size_t i = 0; i < window.sizes.size(); ++i) {
    window.sizes[i] = weights.size(roles.kernel[2 + i]);
    window.low[i] = fixed_amount(instruction, i);
    window.high[i] = high_for(window, i, x.size(roles.input[2 + i]),
                              axes_.bound(layout(result, roles.output[2 + i])));
  }
  const auto precision = static_cast<hlo::Precision>(instruction.lists[6][2]);
  return {spread(hlo::convolution(x, weights, roles, window, feature_groups, batch_groups,
                                  precision, result.dtype()),
                 spatial(roles.output), result)};
}

Values Rewriter::reduce_window(const Instruction& instruction) {
  const Value input = instruction.operands[0];
  const Value result = instruction.results[0];
  const int64_t rank = input.rank();
  hlo::Window window = window_of(instruction);
  Dims windowed;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const Layout& from = layout(input, axis);
    const Layout& to = layout(result, axis);
    const size_t size_index = (2 * rank) + axis;
    const bool in_step = from == to && window.strides[axis] == 1 && window.dilations[axis] == 1 &&
                         window.base_dilations[axis] == 1 &&
                         amount(instruction, rank + axis).integer == 0;
    const Quantity size = plan_.variation().at(outline_.place_of_amount(instruction, size_index));
    if (in_step && plan_.layout(size) == from) {  // a running sum, say
      window.sizes[axis] = axes_.bound(from);
      window.low[axis] = window.sizes[axis] - 1;
    } else {
      window.sizes[axis] = fixed_amount(instruction, size_index);
      window.low[axis] = fixed_amount(instruction, axis);
    }
    if (in_step && window.sizes[axis] == 1) continue;
    windowed.push_back(axis);
    window.high[axis] =
        std::max<int64_t>(high_for(window, axis, axes_.bound(from), axes_.bound(to)), 0);
  }
  const Values given = operands(instruction);
  const Values inits(given.begin() + (std::ssize(given) / 2), given.end());
  Values inputs;
  for (Value init : inits)
    inputs.push_back(compacted(instruction.operands[inputs.size()], windowed, init));
  Values results = hlo::reduce_window(inputs, inits, window, [&](Values a, const Values& b) {
    a.insert(a.end(), b.begin(), b.end());
    return inline_region(instruction.regions[0], a);
  });
  for (Value& each : results) each = spread(each, windowed, result);
  return results;
}

// Only max pooling has one. It keeps the first of equals, and a window's padding comes last.
Values Rewriter::select_and_scatter(const Instruction& instruction) {
  const std::vector<Dims>& lists = instruction.lists;
  const Value input = instruction.operands[0];
  const Value source = instruction.operands[1];
  hlo::Window window =
      hlo::Window{.sizes = lists[0], .strides = lists[1], .low = lists[2], .high = lists[3]}
          .completed(input.rank());
  Dims windowed;
  for (int64_t axis = 0; axis < input.rank(); ++axis) {
    if (Dims{lists[0][axis], lists[1][axis], lists[2][axis], lists[3][axis]} == Dims{1, 1, 0, 0} &&
        layout(input, axis) == layout(source, axis))
      continue;
    windowed.push_back(axis);
    window.high[axis] = std::max<int64_t>(
        high_for(window, axis, axes_.bound(layout(input, axis)), axes_.bound(layout(source, axis))),
        0);
  }
  const Value x = compacted(input, windowed, -ops::kInfinity);
  Value shares = compacted(source, windowed, 0);
  for (int64_t axis : windowed)
    shares = pad_in_dim(shares, 0, axis, 0, window.count(x.dims())[axis] - shares.size(axis));
  const auto keeps_first = [&](Value a, Value b) {
    return inline_region(instruction.regions[0], {a, b})[0];
  };
  return {spread(hlo::select_and_scatter(x, shares, window, keeps_first), windowed,
                 instruction.results[0])};
}

// One more key puts the padding last.
Values Rewriter::sort(const Instruction& instruction) {
  const int64_t axis = instruction.axes[0];
  const Layout& along = layout(instruction.operands[0], axis);
  Values inputs = operands(instruction);
  if (is_fixed(along)) return copy(instruction, inputs);
  const size_t count = inputs.size();
  inputs.push_back(ops::along(axes_.valid(along), inputs[0], axis));
  Values results = hlo::sort(inputs, axis, [&](const Values& left, const Values& right) {
    Values pairs;
    for (size_t i = 0; i < count; ++i) pairs.insert(pairs.end(), {left[i], right[i]});
    return left.back() & (~right.back() | inline_region(instruction.regions[0], pairs)[0]);
  });
  results.pop_back();
  for (Value& each : results) each = axes_.spread(each, axis, along);
  return results;
}

// Of equal elements the first is taken, so the padding may equal the least of them.
Values Rewriter::top_k(const Instruction& instruction) {
  const Value exact = instruction.operands[0];
  const Value result = instruction.results[0];
  const Dims last{exact.rank() - 1};
  Value x = values_[exact.id()];
  if (!is_fixed(layout(exact, last[0]))) {
    require(exact.dtype() == DType::F32, "top_k takes bounds only in float32");
    // It orders by bits, in which a NaN with a sign is below -inf.
    x = compacted(exact, last, -ops::kInfinity);
    const Value below = ops::any(is_nan(x) & ops::sign_bit(x), last);
    const Value least = bitcast_convert(hlo::constant(x.builder(), DType::I32, -1), DType::F32);
    x = compacted(exact, last, select(ops::unreduce(below, x, last), least, -ops::kInfinity));
  }
  Values best = hlo::top_k(x, std::min(axes_.bound(layout(result, last[0])), x.size(last[0])));
  for (Value& each : best) each = spread(each, last, result);
  return best;
}

Values Rewriter::kernel(const Instruction& instruction) {
  auto next_list = instruction.lists.begin();
  const auto paddable = [&](Value exact) -> const Dims& {
    for (int64_t axis : hlo::other_axes(exact.rank(), *next_list)) {
      if (!is_fixed(layout(exact, axis)))
        throw ops::KernelRefused(ops::kernel_kind(instruction), "a size that it fixes changes",
                                 false);
    }
    return *next_list++;
  };
  Values given;
  for (Value operand : instruction.operands)
    given.push_back(compacted(operand, paddable(operand), 0));
  Instruction padded = instruction;
  padded.attributes += R"(, "is_padded": true)";
  Values results = copy(padded, given);
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = spread(results[i], paddable(instruction.results[i]), instruction.results[i]);
  return results;
}

}  // namespace torch_tpu::bounds
