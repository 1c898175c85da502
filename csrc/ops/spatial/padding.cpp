// Padding with a constant, a reflection or the edge, and the gradients.
#include <algorithm>

#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

// PyTorch lists the amounts in pairs, from the last axis backwards. A negative one crops.
struct Amounts {
  Amounts(const Dims& pairs, int64_t rank)
      : low(rank), high(rank), first(rank - (std::ssize(pairs) / 2)) {
    require(pairs.size() % 2 == 0 && first >= 0, "bad length of pad");
    for (int64_t axis = first; axis < rank; ++axis) {
      low[axis] = pairs[2 * (rank - 1 - axis)];
      high[axis] = pairs[(2 * (rank - 1 - axis)) + 1];
    }
  }

  Dims low, high;
  int64_t first;  // axis
};

Value constant_pad(Value x, const Dims& pairs, Operand fill) {
  const auto [low, high, first] = Amounts(pairs, x.rank());
  for (int64_t axis = first; axis < x.rank(); ++axis) {
    require(x.size(axis) + std::min<int64_t>(low[axis], 0) + std::min<int64_t>(high[axis], 0) >= 0,
            "the padding crops more than there is");
  }
  return pad(x, fill.to(x.dtype()), low, high);
}
LOWER("constant_pad_nd", constant_pad, Strides::Channels);

template <bool kReflect>
Value pad_from_inside(Value x, const Dims& pairs) {
  const auto [low, high, first] = Amounts(pairs, x.rank());
  require((first == 1 || first == 2) && x.dtype() != DType::Bool &&
              count(x, range(first - 1, x.rank())) > 0,
          "bad input for padding");
  for (int64_t axis = first; axis < x.rank(); ++axis) {
    const int64_t size = x.size(axis);
    require(size + low[axis] + high[axis] > 0, "the output is too small");
    const auto border = [&](int64_t width, bool at_end) {
      const int64_t taken = kReflect ? width : 1;
      const int64_t skipped = kReflect ? 1 : 0;
      const int64_t start = at_end ? size - skipped - taken : skipped;
      Dims dims = x.dims();
      dims[axis] = width;
      return broadcast_to(reverse(slice_in_dim(x, axis, start, start + taken), {axis}), dims);
    };
    const int64_t before = std::max<int64_t>(low[axis], 0);
    const int64_t after = std::max<int64_t>(high[axis], 0);
    x = pad_in_dim(concatenate({border(before, false), x, border(after, true)}, axis), 0, axis,
                   low[axis] - before, high[axis] - after);
  }
  return x;
}
LOWER("reflection_pad1d reflection_pad2d reflection_pad3d", pad_from_inside<true>,
      Strides::Channels);
LOWER("replication_pad1d replication_pad2d replication_pad3d", pad_from_inside<false>,
      Strides::Channels);

template <bool kReflect>
Value fold_borders(Value grad_output, const Type& input, const Dims& pairs) {
  const auto [low, high, first] = Amounts(pairs, input.rank());
  Value grad = widen(grad_output);
  for (int64_t axis = first; axis < input.rank(); ++axis) {
    const int64_t size = input.dims[axis];
    const int64_t before = std::max<int64_t>(low[axis], 0);
    const int64_t after = std::max<int64_t>(high[axis], 0);
    const Value whole = pad_in_dim(grad, 0, axis, before - low[axis], after - high[axis]);
    require(whole.size(axis) == before + size + after, "the gradient does not match the padding");
    const auto folded = [&](int64_t start, int64_t width, bool at_end) {
      const Value border = slice_in_dim(whole, axis, start, start + width);
      const Value part =
          kReflect ? reverse(border, {axis})
                   : reshape(reduce_sum(border, {axis}), kept_dims(border.dims(), {axis}));
      const int64_t near = kReflect ? 1 : 0;
      const int64_t far = size - near - part.size(axis);
      return pad_in_dim(part, 0, axis, at_end ? far : near, at_end ? near : far);
    };
    grad = slice_in_dim(whole, axis, before, before + size) + folded(0, before, false) +
           folded(before + size, after, true);
  }
  return convert(grad, input.dtype);
}
LOWER("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward",
      fold_borders<true>, Strides::Channels);
LOWER("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
      fold_borders<false>, Strides::Channels);

}  // namespace
}  // namespace torch_tpu::ops
