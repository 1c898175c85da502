// Comparisons, logical and bitwise ops, and selection.
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

POINTWISE("eq.Tensor eq.Scalar", Exact, [](Value a, Value b) { return eq(a, b); });
POINTWISE("ne.Tensor ne.Scalar", Exact, [](Value a, Value b) { return ne(a, b); });
POINTWISE("lt.Tensor lt.Scalar", Exact, [](Value a, Value b) { return a < b; });
POINTWISE("le.Tensor le.Scalar", Exact, [](Value a, Value b) { return a <= b; });
POINTWISE("gt.Tensor gt.Scalar", Exact, [](Value a, Value b) { return a > b; });
POINTWISE("ge.Tensor ge.Scalar", Exact, [](Value a, Value b) { return a >= b; });

Value truth(Value x) { return convert(x, DType::Bool); }
POINTWISE("logical_and", Exact, [](Value a, Value b) { return truth(a) & truth(b); });
POINTWISE("logical_or", Exact, [](Value a, Value b) { return truth(a) | truth(b); });
POINTWISE("logical_xor", Exact, [](Value a, Value b) { return truth(a) ^ truth(b); });
POINTWISE("logical_not", Exact, [](Value x) { return ~truth(x); });

POINTWISE("bitwise_and.Tensor", Exact, [](Value a, Value b) { return a & b; });
POINTWISE("bitwise_or.Tensor", Exact, [](Value a, Value b) { return a | b; });
POINTWISE("bitwise_xor.Tensor", Exact, [](Value a, Value b) { return a ^ b; });
POINTWISE("bitwise_not", Exact, [](Value x) { return ~x; });
POINTWISE(
    "bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar __ilshift__.Tensor "
    "__ilshift__.Scalar",
    Exact, [](Value a, Value b) { return shift_left(a, b); });
POINTWISE(
    "bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar __irshift__.Tensor "
    "__irshift__.Scalar",
    Exact, [](Value a, Value b) {
      return is_signed(a.dtype()) ? shift_right_arithmetic(a, b) : shift_right_logical(a, b);
    });

Value equals_infinity(Value x, const Term& infinity) {
  accept_only(!is_complex(x.dtype()), "complex numbers have no order");
  return is_float(x.dtype()) ? eq(x, infinity) : full_like(truth(x), false);
}
POINTWISE("isnan", Widened, is_nan);
POINTWISE("isposinf", Widened, [](Value x) { return equals_infinity(x, highest(DType::F32)); });
POINTWISE("isneginf", Widened, [](Value x) { return equals_infinity(x, lowest(DType::F32)); });
POINTWISE("signbit", Exact, sign_bit);

POINTWISE("where.self", Exact, [](Operand condition, Value a, Value b) {
  accept_only(condition.is_number() || condition.tensor().dtype() == DType::Bool,
              "expected a boolean condition");
  return select(condition.to(DType::Bool), a, b);
});

Value masked_fill(Op& op, Value x, Value mask, Operand fill) {
  if (!fill.is_number() && !is_complex(x.dtype()) && is_complex(fill.tensor().dtype())) {
    op.check(eq(imag(fill.tensor()), 0), Error::Kind::Runtime,
             str("value cannot be converted to type ", x.dtype()));
  }
  require(fill.is_number() || fill.tensor().rank() == 0, "expected a 0-dimensional value");
  return select(mask, fill.to(x.dtype()), x);
}
LOWER("masked_fill.Scalar masked_fill.Tensor", masked_fill);

// Its result is dropped: the check is what stays.
LOWER("torch_tpu::check", [](Op& op, Value holds, std::string_view message) {
  op.check(convert(holds, DType::Bool), Error::Kind::Runtime, message);
  return constant(op.builder(), DType::Bool, true);
});

Value isin(Op& op, Operand elements, Operand candidates, bool /*assume_unique*/, bool invert) {
  const Value x = elements.to(op.operation().common);
  const Value set = candidates.to(op.operation().common);
  const Value found = any(eq(as_coordinates(x), flatten(set)), {x.rank()});
  return invert ? ~found : found;
}
LOWER("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor", isin);

}  // namespace
}  // namespace torch_tpu::ops
