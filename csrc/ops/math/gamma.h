// What the gamma function's relatives share.
#pragma once

#include "ops/common.h"

namespace torch_tpu::ops {

/// log(x^a exp(-x) / gamma(a)), without the cancellation of its terms for a large `a`.
Value log_gamma_weight(Value a, Value x);

}  // namespace torch_tpu::ops
