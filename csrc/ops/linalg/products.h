// The contraction that lowerings use for operands that may be float64.
#pragma once

#include "ops/common.h"

namespace torch_tpu::ops {

/// dot_general, except that a small float64 product is a sum of its terms.
Value tensordot(Value lhs, Value rhs, const DotAxes& axes, Precision precision, DType result);

}  // namespace torch_tpu::ops
