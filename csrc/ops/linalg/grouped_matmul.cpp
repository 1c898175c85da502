// Products of groups of rows with a matrix each, as a mixture of experts has them.
#include <algorithm>

#include "ops/linalg/matmul.h"

namespace torch_tpu::ops {
namespace {

// Rows that `ends` splits into groups, as a loop over each tile of rows and each group that has a
// part of it. XLA's own ragged_dot does not run on its CPU plugin, which would leave it untested.
class Groups {
 public:
  Groups(Value ends, int64_t rows)
      : ends_(ends),
        tile_(std::clamp<int64_t>(rows, 1, kTile)),
        tiles_((rows + tile_ - 1) / tile_) {
    require(ends.rank() == 1 && ends.dtype() == DType::I32, "expected a vector of int32 offsets");
  }

  // With whole tiles of rows.
  Value padded(Value x) const { return pad_in_dim(x, 0, 0, 0, (tiles_ * tile_) - x.size(0)); }
  Value tile_of(Value x, Value first) const { return dynamic_slice_in_dim(x, 0, first, tile_); }

  // `step(total, group, first row, mask)` gives the next total. The mask is [row of the tile, 1].
  Value fold(Value total, const std::function<Value(Value, Value, Value, Value)>& step) const {
    if (tiles_ == 0 || ends_.numel() == 0 || total.numel() == 0) return total;
    const Value bounds = pad_in_dim(ends_, 0, 0, 1, 0);
    const Value zero = scalar_like(ends_, 0);
    return for_loop(tiles_ + ends_.numel() - 1, {total, zero}, [&](Value i, const Values& s) {
      const Value group = s[1];
      const Value first = (i - group) * tile_;
      const auto bound = [&](Value k) {
        return reshape(dynamic_slice_in_dim(bounds, 0, k, 1), {});
      };
      const Value rows = first + iota(ends_.builder(), {DType::I32, {tile_, 1}}, 0);
      const Value end = bound(group + 1);
      const Value finished = (end <= first + tile_) | eq(i - group, tiles_ - 1);
      return Values{step(s[0], group, first, (rows >= bound(group)) & (rows < end)),
                    group + convert(finished & (group < ends_.numel() - 1), DType::I32)};
    })[0];
  }

 private:
  static constexpr int64_t kTile = 256;

  Value ends_;
  int64_t tile_, tiles_;
};

Value by_rows(Op& op, Precision precision, Value a, Value b, Value ends) {
  require(b.size(0) == ends.numel() && a.size(1) == b.size(1), "the shapes cannot be multiplied");
  const Groups groups(ends, a.size(0));
  const Value x = groups.padded(a);
  const Value y = groups.fold(
      full(op.builder(), {a.dtype(), {x.size(0), b.size(2)}}, 0),
      [&](Value total, Value group, Value first, Value mask) {
        const Value weight = reshape(dynamic_slice_in_dim(b, 0, group, 1), {b.size(1), b.size(2)});
        const Value part = contract(op, precision, groups.tile_of(x, first), weight, 0);
        return dynamic_update_slice_in_dim(
            total, select(mask, convert(part, a.dtype()), groups.tile_of(total, first)), 0, first);
      });
  return slice_in_dim(y, 0, 0, a.size(0));
}

Value by_shared_axis(Op& op, Precision precision, Value a, Value b, Value ends) {
  require(a.size(1) == b.size(0), "the shapes cannot be multiplied");
  const Groups groups(ends, b.size(0));
  const Value left = groups.padded(transpose(a, {1, 0}));
  const Value right = groups.padded(b);
  const Value sums = groups.fold(
      full(op.builder(), {widened(a.dtype()), {ends.numel(), a.size(0), b.size(1)}}, 0),
      [&](Value total, Value group, Value first, Value mask) {
        const Value rows = transpose(select(mask, groups.tile_of(left, first), 0), {1, 0});
        const Value part =
            contract(op, precision, rows, select(mask, groups.tile_of(right, first), 0), 0);
        return dynamic_update_slice_in_dim(total, dynamic_slice_in_dim(total, 0, group, 1) + part,
                                           0, group);
      });
  return convert(sums, a.dtype());
}

// `ends` splits the rows of a 2-D `a`, the columns of a 2-D `b`, or if both are 2-D what they
// share.
LOWER("_grouped_mm", [](Op& op, Precision precision, Value a, Value b, std::optional<Value> ends,
                        const std::optional<Type>& bias, std::optional<DType> dtype) {
  require(real_float(a).rank() / 2 == 1 && b.rank() / 2 == 1 && !bias && a.dtype() == b.dtype() &&
              dtype.value_or(a.dtype()) == a.dtype() &&
              ends.has_value() == (a.rank() + b.rank() < 6),
          "expected 2-D or 3-D matrices of one dtype, offsets unless both are 3-D, and no bias");
  if (!ends) return convert(contract(op, precision, a, b, 1), a.dtype());
  if (a.rank() == 2) return (b.rank() == 3 ? by_rows : by_shared_axis)(op, precision, a, b, *ends);
  return transpose(by_rows(op, precision, transpose(b, {1, 0}), transpose(a, {0, 2, 1}), *ends),
                   {1, 0});
});

}  // namespace
}  // namespace torch_tpu::ops
