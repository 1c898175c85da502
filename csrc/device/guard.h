// What PyTorch calls for the current device, streams and events.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace torch_tpu::device {

const c10::impl::DeviceGuardImplInterface& guard();

}  // namespace torch_tpu::device
