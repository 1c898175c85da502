// Ops that move, join or mask elements without arithmetic. Views are in trace/view_plan.cpp.
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

LOWER("cat", [](Op& op, const Values& tensors, int64_t dim) {
  if (op.result().numel() == 0) return full(op.builder(), op.result(), 0);
  Values parts;
  for (Value tensor : tensors) {
    if (tensor.numel() > 0) parts.push_back(convert(tensor, op.result().dtype));
  }
  return concatenate(parts, wrap_dim(dim, op.result().rank()));
});

LOWER(
    "flip",
    [](Value x, const Dims& dims) {
      return dims.empty() ? x : reverse(x, wrap_dims(dims, x.rank()));
    },
    Strides::LikeFirst);

Value roll(Value x, const Dims& shifts, const Dims& dims) {
  if (dims.empty() && shifts.size() == 1) {
    return reshape(roll(flatten(x), shifts, {0}), x.dims());
  }
  require(!shifts.empty() && shifts.size() == dims.size(), "shifts and dimensions must align");
  if (x.numel() == 0) return x;
  for (size_t i = 0; i < dims.size(); ++i) {
    const int64_t axis = wrap_dim(dims[i], x.rank());
    const int64_t size = x.size(axis);
    const int64_t start = (size - shifts[i] % size) % size;
    x = concatenate({slice_in_dim(x, axis, start, size), slice_in_dim(x, axis, 0, start)}, axis);
  }
  return x;
}
LOWER("roll", roll, Strides::Channels);

// How far each element lies above the main diagonal, and `diagonal` as a comparable scalar.
std::pair<Value, Value> heights(Value x, Operand diagonal) {
  const Value height = iota_like(x, x.rank() - 1) - iota_like(x, x.rank() - 2);
  return {height, diagonal.to(height.dtype())};
}
LOWER("tril", [](Value x, Operand diagonal) {
  const auto [height, limit] = heights(x, diagonal);
  return select(height <= limit, x, 0);
});
LOWER("triu", [](Value x, Operand diagonal) {
  const auto [height, limit] = heights(x, diagonal);
  return select(height >= limit, x, 0);
});

LOWER(
    "channel_shuffle",
    [](Value x, int64_t groups) {
      require(x.rank() > 2 && groups > 0 && x.size(1) % groups == 0,
              "the channels do not divide into the groups");
      const Value grouped = reshape(
          x, concat({x.size(0), groups, x.size(1) / groups}, take(x.dims(), range(2, x.rank()))));
      return reshape(move_axis(grouped, 1, 2), x.dims());
    },
    Strides::Channels);

LOWER("repeat", [](Value x, const Dims& repeats) {
  require(std::ssize(repeats) >= x.rank(), "fewer repeats than dimensions");
  const Dims sizes = concat(Dims(repeats.size() - x.rank(), 1), x.dims());
  Dims tiled;
  Dims axes;
  Dims merged;
  for (size_t i = 0; i < repeats.size(); ++i) {
    tiled.insert(tiled.end(), {repeats[i], sizes[i]});
    axes.push_back(std::ssize(tiled) - 1);
    merged.push_back(repeats[i] * sizes[i]);
  }
  return reshape(broadcast_in_dim(reshape(x, sizes), tiled, axes), merged);
});

}  // namespace
}  // namespace torch_tpu::ops
