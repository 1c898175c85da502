// Products of 8-bit and 4-bit types, and the rounding that quantization-aware training simulates.
#include "base/policy.h"
#include "ops/exact.h"
#include "ops/linalg/matmul.h"

namespace torch_tpu::ops {
namespace {

LOWER("_int_mm", [](Value a, Value b) {
  accept_only(a.rank() == 2 && b.rank() == 2 && a.dtype() == DType::I8,
              "expected matrices of int8");
  return dot_general(a, b, {{1}, {0}}, Precision::Default, DType::I32);
});

LOWER("_weight_int8pack_mm", [](Precision precision, Value x, Value weight, Value scales) {
  require(real_float(x).rank() == 2 && weight.rank() == 2 && weight.dtype() == DType::I8 &&
              scales.dims() == Dims{weight.size(0)},
          "expected a matrix, an int8 weight and a scale for each of its rows");
  const Value y = tensordot(x, convert(weight, x.dtype()), {{1}, {1}},
                            precision_for(x.dtype(), precision), widened(x.dtype()));
  return convert(y * convert(scales, y.dtype()), x.dtype());
});

// The shape is CUDA's, and so is the rule that a slice of its first two axes is a block of the
// weight. Taken as [row / 8, column], a word holds 8 rows, the first in its lowest bits. Users
// store this layout, so it cannot change.
constexpr int64_t kNibbles = 8, kTileColumns = 16;

Value nibble_shifts(Value like) {
  return along(iota(like.builder(), {like.dtype(), {kNibbles}}, 0) * 4, like, 1);
}

Value pack_int4(Value pairs, int64_t tiles) {
  require(pairs.rank() == 2 && pairs.dtype() == DType::U8,
          "expected a matrix of uint8, with two columns of the weight in each");
  require(tiles == 2 || tiles == 4 || tiles == 8, "innerKTiles must be 2, 4 or 8, but is ", tiles);
  const int64_t rows = pairs.size(0), columns = 2 * pairs.size(1);
  require(rows % kNibbles == 0 && columns % (tiles * kTileColumns) == 0, "expected a multiple of ",
          kNibbles, " rows and of ", tiles * kTileColumns, " columns, but got ", rows, " by ",
          columns);
  const Value bytes = reshape(convert(pairs, DType::I32), {rows / kNibbles, kNibbles, columns / 2});
  const auto words = [&](Value nibbles) {
    return as_coordinates(reduce(shift_left(nibbles, nibble_shifts(bytes)), 0, {1},
                                 [](Value a, Value b) { return a | b; }));
  };
  return reshape(concatenate({words(shift_right_logical(bytes, 4)), words(bytes & 15)}, 2),
                 {rows / kNibbles, columns / (tiles * kTileColumns), 32, tiles / 2});
}
LOWER("_convert_weight_to_int4pack", pack_int4);

// Each group's own sum, as [group, token, nibble, word]. A matrix unit takes as long for one row as
// for its side, so several groups go at once, with a row for each that is zero outside it.
Value sums_of_groups(Op& op, Precision precision, Value x, Value levels, int64_t group) {
  const int64_t tokens = x.size(0), groups = x.size(1) / group;
  int64_t joined = std::clamp<int64_t>(policy::kMatrixSide / tokens, 1, groups);
  while (groups % joined != 0) --joined;
  const int64_t batch = groups / joined, depth = joined * group;
  const Dims dims{batch, joined, tokens, joined, group};
  const Value copies = broadcast_in_dim(
      transpose(reshape(x, {tokens, batch, joined, group}), {1, 0, 2, 3}), dims, {0, 2, 3, 4});
  const auto index = [&](int64_t axis) { return iota(x.builder(), {DType::I32, dims}, axis); };
  const Value rows =
      reshape(select(eq(index(1), index(3)), copies, 0), {batch, joined * tokens, depth});
  const Value weight =
      reshape(convert(levels, x.dtype()), {batch, depth, kNibbles, levels.size(2)});
  return reshape(contract(op, precision, rows, weight, 1),
                 {groups, tokens, kNibbles, levels.size(2)});
}

// A weight is (nibble - 8) * scale + zero, with a scale and a zero for each group of columns.
Value int4_mm(Op& op, Precision precision, Value x, Value packed, int64_t group, Value affine) {
  require(real_float(x).rank() == 2 && packed.rank() == 4 && packed.dtype() == DType::I32 &&
              count(packed, {1, 2, 3}) == x.size(1),
          "expected a matrix, and a weight of as many columns from _convert_weight_to_int4pack");
  const int64_t rows = packed.size(0) * kNibbles, columns = x.size(1);
  require(group > 0 && columns % group == 0, "qGroupSize must divide ", columns, ", but is ",
          group);
  require(affine.dims() == Dims{columns / group, rows, 2} && affine.dtype() == x.dtype(),
          "expected scales and zeros of ", Type{x.dtype(), {columns / group, rows, 2}},
          ", but got ", affine.type());
  // As [column, nibble, word], nothing is spread along the last axis, which is slow on a TPU.
  const Dims dims{columns, kNibbles, packed.size(0)};
  const Value words =
      broadcast_in_dim(transpose(reshape(packed, {dims[2], columns}), {1, 0}), dims, {0, 2});
  const Value levels = shift_right_logical(words, nibble_shifts(words)) & 15;
  const auto part = [&](int64_t i) {
    const Value numbers =
        reshape(slice_in_dim(affine, 2, i, i + 1), {columns / group, dims[2], kNibbles});
    return widen(transpose(numbers, {0, 2, 1}));
  };
  const Value scale = part(0), offset = part(1) - 8 * scale;
  const int64_t tokens = x.size(0);
  const auto result = [&](Value y) {
    return reshape(transpose(convert(y, x.dtype()), {0, 2, 1}), {tokens, rows});
  };
  // Unpacking limits a few tokens, and scaling their sums is then less work than scaling weights.
  if (op.target().has_matrix_unit && x.numel() > 0 &&
      tokens * policy::kWeightsPerScaledSum <= group) {
    const Value sums = sums_of_groups(op, precision, x, levels, group);
    const Value inputs = reduce_sum(reshape(widen(x), {tokens, columns / group, group}), {2});
    const auto spread = [&](Value numbers, const Dims& axes) {
      return broadcast_in_dim(numbers, sums.dims(), axes);
    };
    return result(
        reduce_sum(sums * spread(scale, {0, 2, 3}) +
                       spread(transpose(inputs, {1, 0}), {0, 1}) * spread(offset, {0, 2, 3}),
                   {0}));
  }
  const auto for_each_weight = [&](Value numbers) {
    return reshape(
        broadcast_in_dim(numbers, {columns / group, group, kNibbles, dims[2]}, {0, 2, 3}), dims);
  };
  const Value weight =
      convert(levels, widened(x.dtype())) * for_each_weight(scale) + for_each_weight(offset);
  return result(contract(op, precision, x, convert(weight, x.dtype()), 0));
}
LOWER("_weight_int4pack_mm", int4_mm);

bool is_float8(DType dtype) { return is_float(dtype) && byte_size(dtype) == 1; }

// Each scale is one number, or one for each row of `a` or column of `b`.
Value scaled_mm(Value a, Value b, Value scale_a, Value scale_b, std::optional<Value> bias,
                std::optional<Value> scale_result, std::optional<DType> dtype) {
  require(a.rank() == 2 && b.rank() == 2 && is_float8(a.dtype()) && is_float8(b.dtype()),
          "expected matrices of float8");
  const auto factor = [](Value scale, const Dims& each) {
    require(scale.dtype() == DType::F32 && (scale.numel() == 1 || scale.dims() == each),
            "expected a float32 scale of one element or of shape ", each);
    return scale.numel() == 1 ? reshape(scale, {}) : scale;
  };
  // bfloat16 holds every float8 exactly, and XLA takes the casts off where a chip needs none.
  Value y = dot_general(convert(a, DType::BF16), convert(b, DType::BF16), {{1}, {0}},
                        Precision::Default, DType::F32);
  y = y * factor(scale_a, {a.size(0), 1}) * factor(scale_b, {1, b.size(1)});
  if (bias) y = y + along(convert(*bias, DType::F32), y, 1);
  const DType result = dtype.value_or(a.dtype());
  if (!is_float8(result)) return convert(y, result);
  if (scale_result) y = y / factor(*scale_result, {});
  return convert(clamp(-largest_finite(result), y, largest_finite(result)), result);
}
LOWER("_scaled_mm", scaled_mm);

// The values that survive quantization, and where none was clipped.
Values fake_quantize(Op& op, Value input, Value scale, Value zero, int64_t low, int64_t high) {
  require(low <= high, "`quant_min` should be less than or equal to `quant_max`");
  const Value x = convert(real_float(input), DType::F32);
  const Value level =
      round_nearest_even(x * exact_quotient(op, scalar_like(scale, 1), scale)) + zero;
  const Value kept = select(is_nan(level), low, clamp(low, level, high));
  return {convert(select(eq(kept, zero), 0, (kept - zero) * scale), input.dtype()),
          eq(kept, level)};
}

Value number(const Operand& operand) { return reshape(operand.to(DType::F32), {}); }

LOWER(
    "fake_quantize_per_tensor_affine_cachemask",
    [](Op& op, Value x, Operand scale, int64_t zero, int64_t low, int64_t high) {
      require(zero >= low && zero <= high,
              "`zero_point` must be between `quant_min` and `quant_max`");
      return fake_quantize(op, x, number(scale), constant(x.builder(), DType::F32, zero), low,
                           high);
    },
    Strides::LikeFirst);

LOWER(
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    [](Op& op, Value x, Operand scale, Operand zero, Operand enabled, int64_t low, int64_t high) {
      const Values results = fake_quantize(op, x, number(scale), number(zero), low, high);
      const Value off = eq(number(enabled), 0);
      return Values{select(off, x, results[0]), off | results[1]};
    },
    Strides::LikeFirst);

LOWER(
    "fake_quantize_per_channel_affine_cachemask",
    [](Op& op, Value x, Value scale, Value zero, int64_t axis, int64_t low, int64_t high) {
      accept_only(zero.dtype() == DType::I32 && scale.dtype() == DType::F32,
                  "expected float32 scales and int32 zero points");
      op.check((zero >= low) & (zero <= high), Error::Kind::Runtime,
               "`zero_point` must be between `quant_min` and `quant_max`");
      return fake_quantize(op, x, along(scale, x, axis), along(convert(zero, DType::F32), x, axis),
                           low, high);
    },
    Strides::LikeFirst);

}  // namespace
}  // namespace torch_tpu::ops
