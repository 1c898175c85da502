// Sums a large product over the ranks in blocks of rows, so that each block can travel while the
// next is computed. Under tensor parallelism nothing else could run meanwhile.
#pragma once

#include "hlo/builder.h"

namespace torch_tpu::ops {

/// Rewrites the builder's function, and gives its new `results`.
hlo::Values with_pipelined_sums(hlo::Builder& builder, hlo::Values results);

}  // namespace torch_tpu::ops
