// A write to a few elements of a view, as one write to those elements of its storage.
#pragma once

#include "ops/translation.h"

namespace torch_tpu::ops {

/// As `overwrite`. If `update` is that very part of `x` after a scatter or a smaller update, it
/// costs only what they changed.
hlo::Value write_box(const Op& op, hlo::Value x, hlo::Value update, const hlo::Values& starts);

}  // namespace torch_tpu::ops
