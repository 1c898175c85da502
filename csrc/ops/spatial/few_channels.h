// libtpu compiles a convolution of 3 channels in seconds at one pass, and one of 8 at six. With
// few channels and several passes it does not finish, so those take one of the first two forms.
#pragma once

#include "ops/common.h"

namespace torch_tpu::ops {

struct ConvolutionPlan {
  ConvolutionLayout layout;
  Window window;
  int64_t feature_groups, batch_groups;
};

/// As hlo::convolution, at the same precision, with a result of the widened type.
Value compilable_convolution(const Target& target, Value input, Value kernel,
                             const ConvolutionPlan& plan, Precision precision);

}  // namespace torch_tpu::ops
