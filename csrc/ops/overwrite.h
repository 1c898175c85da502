// Writing part of a tensor.
#pragma once

#include "ops/translation.h"

namespace torch_tpu::ops {

/// dynamic_update_slice, for an update that may be computed from `x` itself.
hlo::Value overwrite(const Op& op, hlo::Value x, hlo::Value update, const hlo::Values& starts);

}  // namespace torch_tpu::ops
