// Random state is a seed and an offset on the host, so saving or restoring it needs no sync.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

#include "trace/node.h"

namespace torch_tpu::device {

const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator new_generator(c10::DeviceIndex device);

/// The key for one op's random numbers. It advances `generator`, or else the device's default one.
uint64_t next_key(const std::optional<at::Generator>& generator, c10::DeviceIndex device);
/// The same as two scalars. In a capture they are left for each call to supply.
std::array<trace::Scalar, 2> draw_key(const std::optional<at::Generator>& generator,
                                      c10::DeviceIndex device);

}  // namespace torch_tpu::device
