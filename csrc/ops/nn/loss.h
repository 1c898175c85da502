// How a loss is reduced, as at::Reduction says.
#pragma once

#include "ops/common.h"

namespace torch_tpu::ops {

inline constexpr int64_t kNone = 0;
inline constexpr int64_t kMean = 1;

inline Value reduced(Value losses, int64_t reduction) {
  if (reduction == kNone) return losses;
  const Dims axes = range(losses.rank());
  return reduction == kMean ? mean(losses, axes) : reduce_sum(losses, axes);
}

}  // namespace torch_tpu::ops
