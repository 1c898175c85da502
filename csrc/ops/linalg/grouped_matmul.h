// The two grouped products, each as a loop, which is the reference, and by a kernel.
//
// By rows, `ends` splits the rows of the matrix `a`, and `b` has a matrix for each group. By the
// shared axis, it splits what two matrices sum over, and the result has a matrix for each group.
#pragma once

#include "ops/common.h"

namespace torch_tpu::ops {

Value loop_by_rows(Op& op, Precision precision, Value a, Value b, Value ends, DType dtype);
Value loop_by_shared_axis(Op& op, Precision precision, Value a, Value b, Value ends, DType dtype);

bool takes_megablox(Op& op, Value a, Value b, Value ends);
Value megablox_by_rows(Precision precision, Value a, Value b, Value ends, DType dtype);
Value megablox_by_shared_axis(Precision precision, Value a, Value b, Value ends, DType dtype);

}  // namespace torch_tpu::ops
