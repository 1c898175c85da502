// An all-reduce of COO tensors, as DDP makes of sparse gradients.
#pragma once

#include "distributed/group.h"

namespace torch_tpu::distributed {

/// Gives `x` the entries of all `ranks`. Their counts are read, since they may differ.
void sum_sparse(const Group& group, int64_t ranks, at::Tensor& x, const c10d::ReduceOp& op);

}  // namespace torch_tpu::distributed
