// Gives a program an array whose buffer is padded in another way than it expects, or not at all.
#pragma once

#include "execution/program.h"

namespace torch_tpu::execution {

/// In these, null stands for an array that fills its buffer.
bool same_padding(const std::shared_ptr<const bounds::Padding>& a,
                  const std::shared_ptr<const bounds::Padding>& b);
/// A copy in another padding. It waits for the buffer, and then takes the global lock.
pjrt::Buffer repadded(const hlo::Type& type, const pjrt::Buffer& buffer,
                      const bounds::Padding* from, const bounds::Padding* to, int device);

/// Null stands for no padding. Another buffer than the array's own stays with it for the next time.
/// It needs the global lock, and may wait for the device.
const pjrt::Buffer& buffer_with(const std::shared_ptr<const bounds::Padding>& padding, Array& array,
                                int device);

/// Waits for the array's elements, without their padding.
void read(const Array& array, std::span<std::byte> destination);

/// Waits, without the lock, for the inputs that will be read on the host to be padded anew. Returns
/// whether it did, after which the segment is no longer valid.
bool await_moved_inputs(Lock& lock, const Program& program, const Segment& segment, int device);

}  // namespace torch_tpu::execution
