// Products of 8-bit types, and the rounding that quantization-aware training simulates.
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
