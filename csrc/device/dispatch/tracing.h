// torch.jit.trace does not record `convolution`, but the `_convolution` that PyTorch's kernel
// calls.
#pragma once

#include <ATen/core/stack.h>

namespace torch_tpu::device {

/// Under the tracer it serves a call of `convolution` in that way, and returns true.
bool trace_convolution(torch::jit::Stack& stack);

}  // namespace torch_tpu::device
