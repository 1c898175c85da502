// PJRT stages every transfer itself, so pinned memory is ordinary memory that is known as pinned.
#pragma once

#include <c10/core/Allocator.h>

namespace torch_tpu::device {

c10::Allocator& pinned_allocator();
bool is_pinned(const void* data);
void register_pinned_allocator();

}  // namespace torch_tpu::device
