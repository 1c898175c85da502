// Products of groups of rows with a matrix each, as a mixture of experts has them.
#include "ops/linalg/grouped_matmul.h"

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
        tiles_((rows + tile_ - 1) / tile_) {}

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

}  // namespace

Value loop_by_rows(Op& op, Precision precision, Value a, Value b, Value ends, DType dtype) {
  const Groups groups(ends, a.size(0));
  const Value x = groups.padded(a);
  const Value y = groups.fold(
      full(op.builder(), {dtype, {x.size(0), b.size(2)}}, 0),
      [&](Value total, Value group, Value first, Value mask) {
        const Value weight = reshape(dynamic_slice_in_dim(b, 0, group, 1), {b.size(1), b.size(2)});
        const Value part = contract(op, precision, groups.tile_of(x, first), weight, 0);
        return dynamic_update_slice_in_dim(
            total, select(mask, convert(part, dtype), groups.tile_of(total, first)), 0, first);
      });
  return slice_in_dim(y, 0, 0, a.size(0));
}

Value loop_by_shared_axis(Op& op, Precision precision, Value a, Value b, Value ends, DType dtype) {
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
  return convert(sums, dtype);
}

namespace {

// `ends` splits the rows of a 2-D `a`, the columns of a 2-D `b`, or if both are 2-D what they
// share.
Value grouped_product(Op& op, Precision precision, Value a, Value b, std::optional<Value> given,
                      DType dtype) {
  require(a.rank() / 2 == 1 && b.rank() / 2 == 1 && a.dtype() == b.dtype() &&
              given.has_value() == (a.rank() + b.rank() < 6),
          "expected 2-D or 3-D matrices of one dtype, and offsets unless both are 3-D");
  if (!given) return convert(contract(op, precision, a, b, 1), dtype);
  if (a.rank() == 3) {
    return transpose(
        grouped_product(op, precision, transpose(b, {1, 0}), transpose(a, {0, 2, 1}), given, dtype),
        {1, 0});
  }
  const Value ends = *given;
  require(ends.rank() == 1 && ends.dtype() == DType::I32, "expected a vector of int32 offsets");
  require(a.size(1) == b.size(-2) && (b.rank() == 2 || b.size(0) == ends.numel()),
          "the shapes cannot be multiplied");
  if (takes_megablox(op, a, b, ends))
    return (b.rank() == 3 ? megablox_by_rows : megablox_by_shared_axis)(precision, a, b, ends,
                                                                        dtype);
  return (b.rank() == 3 ? loop_by_rows : loop_by_shared_axis)(op, precision, a, b, ends, dtype);
}

LOWER("_grouped_mm", [](Op& op, Precision precision, Value a, Value b, std::optional<Value> ends,
                        const std::optional<Type>& bias, std::optional<DType> dtype) {
  require(!bias && dtype.value_or(a.dtype()) == a.dtype(),
          "expected no bias, and no other dtype for the result");
  return grouped_product(op, precision, real_float(a), b, ends, a.dtype());
});

// The scales of a matrix's `lines`, as [group, line]. Where `ends` splits the lines there is one
// group.
Value by_group(Value scale, int64_t groups, int64_t lines) {
  require(scale.dtype() == DType::F32 && scale.numel() == groups * lines, "expected ",
          groups * lines, " float32 scales, one for each row or column, but got ", scale.dtype(),
          scale.dims());
  return reshape(scale, {groups, lines});
}

// The row of `scales` for the group of each of `count` places.
Value of_each_place(Value scales, Value ends, int64_t count) {
  const Value places = iota(ends.builder(), {DType::I32, {count, ends.numel()}}, 0);
  const Value groups = reduce_sum(convert(places >= ends, DType::I32), {1});
  return gather(scales, as_coordinates(groups), slices_along(0, 2, 1));
}

Value scaled_grouped_product(Op& op, Value a, Value b, Value scale_a, Value scale_b,
                             std::optional<Value> ends, const std::optional<Type>& bias,
                             const std::optional<Type>& scale_result, std::optional<DType> dtype) {
  const auto is_float8 = [](Value x) { return is_float(x.dtype()) && byte_size(x.dtype()) == 1; };
  require(is_float8(a) && is_float8(b) && !bias && !scale_result &&
              dtype.value_or(DType::BF16) == DType::BF16,
          "expected float8 matrices and a bfloat16 result, with no bias and no scale of its own");
  // bfloat16 holds every float8 exactly.
  const Value y = grouped_product(op, Precision::Default, convert(a, DType::BF16),
                                  convert(b, DType::BF16), ends, DType::F32);
  const int64_t groups = ends ? ends->numel() : a.size(0);
  const bool splits_rows = a.rank() < b.rank();
  const bool splits_columns = a.rank() > b.rank();
  const Value rows = by_group(scale_a, splits_rows ? 1 : groups, a.size(-2));
  const Value columns = by_group(scale_b, splits_columns ? 1 : groups, b.size(-1));
  if (y.numel() == 0 || groups == 0) return convert(y, DType::BF16);
  if (!ends || y.rank() == 3) {
    return convert(
        y * broadcast_in_dim(rows, y.dims(), {0, 1}) * broadcast_in_dim(columns, y.dims(), {0, 2}),
        DType::BF16);
  }
  const Value by_row =
      transpose(splits_rows ? rows : of_each_place(rows, *ends, y.size(1)), {1, 0});
  return convert(y * by_row * (splits_rows ? of_each_place(columns, *ends, y.size(0)) : columns),
                 DType::BF16);
}
LOWER("_scaled_grouped_mm", scaled_grouped_product);

}  // namespace
}  // namespace torch_tpu::ops
