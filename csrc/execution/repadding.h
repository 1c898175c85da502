// Gives a program an array whose buffer is padded in another way than it expects, or not at all.
#pragma once

#include "execution/program.h"

namespace torch_tpu::execution {

/// Null stands for no padding. Another buffer than the array's own stays with it for the next time.
/// It needs the global lock, and may wait for the device.
const pjrt::Buffer& buffer_with(const std::shared_ptr<const bounds::Padding>& padding, Array& array,
                                int device);

/// Waits for the array's elements, without their padding.
void read(const Array& array, std::span<std::byte> destination);

/// Whether `buffer_with` has to move the array's value.
bool needs_move(const std::shared_ptr<const bounds::Padding>& padding, const Array& array);

}  // namespace torch_tpu::execution
