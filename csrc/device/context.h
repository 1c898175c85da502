// The current device, and the hooks through which PyTorch finds the backend.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <optional>

namespace torch_tpu::device {

inline constexpr size_t kMostDevices = 128;

/// Autograd asks for the count even for CPU tensors, so it is known without starting PJRT.
c10::DeviceIndex device_count();
void set_device_count(c10::DeviceIndex count);

c10::DeviceIndex current_device();
/// For the threads that have not chosen one.
void set_default_device(c10::DeviceIndex index);
void set_current_device(c10::DeviceIndex index);
/// For an index that has been current before.
void restore_current_device(c10::DeviceIndex index) noexcept;

/// The index that `device` names: the current one if it has none.
c10::DeviceIndex index_of(std::optional<c10::Device> device);

/// Registers the hooks and every kernel.
void register_backend();

const c10::impl::DeviceGuardImplInterface& guard();

}  // namespace torch_tpu::device
