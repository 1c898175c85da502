// Writing part of a tensor.
#pragma once

#include "ops/translation.h"

namespace torch_tpu::ops {

/// dynamic_update_slice, for an update that may be computed from `x` itself.
hlo::Value overwrite(const Op& op, hlo::Value x, hlo::Value update, const hlo::Values& starts);

/// `written` if the scalar `holds`, and otherwise `before`. Where `written` replaces only a part of
/// `before`, it costs that part and can stay in place.
hlo::Value written_if(hlo::Value holds, hlo::Value written, hlo::Value before);

/// If `written` comes from `before` by writes to parts alone, has each take effect only if those of
/// `checks` that were made before it hold. What reads the array in between then needs no copy.
bool guard_partial_writes(const hlo::Values& checks, hlo::Value written, hlo::Value before);

}  // namespace torch_tpu::ops
