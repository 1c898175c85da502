// Greedy non-maximum suppression of boxes, a block at a time, so that its memory is linear.
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

// [a, b]: whether each box of `a` overlaps each of `b` by more than `threshold` of their union.
// Both are [4, box].
Value overlapping(Value a, Value b, Value threshold) {
  const Dims dims{a.size(1), b.size(1)};
  const auto edges = [&](Value boxes, int64_t axis) {
    Values lines;
    for (int64_t i = 0; i < 4; ++i)
      lines.push_back(broadcast_in_dim(flatten(slice_in_dim(boxes, 0, i, i + 1)), dims, {axis}));
    return lines;
  };
  const Values p = edges(a, 0);
  const Values q = edges(b, 1);
  const auto area = [](const Values& box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  const auto shared = [&](int axis) {
    return maximum(minimum(p[axis + 2], q[axis + 2]) - maximum(p[axis], q[axis]), 0);
  };
  const Value both = shared(0) * shared(1);
  return both / (area(p) + area(q) - both) > threshold;
}

// Which of the `boxes`, the best first, are kept.
Value unsuppressed(Value boxes, Operand limit) {
  constexpr int64_t kBlock = 128;
  require(boxes.rank() == 2 && boxes.size(1) == 4, "expected boxes of 4 coordinates");
  const int64_t size = boxes.size(0);
  const int64_t blocks = (size / kBlock) + 1;
  const Value all =
      pad_in_dim(transpose(widen(real_float(boxes)), {1, 0}), 0, 1, 0, (blocks * kBlock) - size);
  const Value threshold = limit.to(all.dtype());
  const Value places = iota(boxes.builder(), {DType::I32, {blocks * kBlock}}, 0);
  const auto step = [&](Value i, const Values& state) {
    const Value start = i * kBlock;
    const Value block = dynamic_slice_in_dim(all, 1, start, kBlock);
    const Value pairs = overlapping(block, block, threshold);
    const Value beats = pairs & (iota_like(pairs, 0) < iota_like(pairs, 1));
    const Value alive = dynamic_slice_in_dim(state[0], 0, start, kBlock);
    // Each round settles at least one more box, and the first that changes nothing is the answer.
    const Value kept = while_loop(
        {alive, constant(boxes.builder(), DType::Bool, true)}, [](const Values& s) { return s[1]; },
        [&](const Values& s) {
          const Value next = alive & ~any(beats & along(s[0], beats, 0), {0});
          return Values{next, any(ne(next, s[0]), {0})};
        })[0];
    const Value hits = overlapping(block, all, threshold);
    const Value beaten = any(hits & along(kept, hits, 0), {0}) & (places >= start + kBlock);
    return Values{dynamic_update_slice_in_dim(state[0] & ~beaten, kept, 0, start)};
  };
  return slice_in_dim(for_loop(blocks, {places < size}, step)[0], 0, 0, size);
}
LOWER("torch_tpu::unsuppressed", unsuppressed);

}  // namespace
}  // namespace torch_tpu::ops
