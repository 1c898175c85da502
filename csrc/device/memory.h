// Storages as PyTorch sees them. Reserving one takes no device memory: a value does, once computed.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include "trace/storage.h"

namespace torch_tpu::device {

c10::Allocator& allocator();
c10::DataPtr reserve(c10::DeviceIndex device, size_t bytes);
trace::Storage& contents(const c10::DataPtr& pointer);

/// Keeps the bytes that both sizes have.
void resize(const c10::Storage& storage, size_t bytes);

c10::Allocator& pinned_allocator();
bool is_pinned(const void* data);
void register_pinned_allocator();

}  // namespace torch_tpu::device
