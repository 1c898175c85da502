// How results are laid out where PyTorch's shape function does not say: as the CPU's kernel would.
#pragma once

#include "device/dispatch/call.h"

namespace torch_tpu::device {

c10::DimVector strides_for(ops::Strides rule, c10::IntArrayRef sizes, Arguments arguments);

}  // namespace torch_tpu::device
