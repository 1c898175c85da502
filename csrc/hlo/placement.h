// Copies between a device's memory and its host's, inside a program, in the form that JAX gives
// them.
#pragma once

#include "hlo/builder.h"

namespace torch_tpu::hlo {

/// The attribute of a parameter or a result that is in the host's memory.
inline constexpr std::string_view kOnHost = "mhlo.memory_kind = \"pinned_host\"";

/// Its result may only be returned, or be given to `from_host`.
Value to_host(Value x);
Value from_host(Value x);

bool is_placement(const Instruction& instruction);
/// Whether `to_host` has made it.
bool is_on_host(Value x);

}  // namespace torch_tpu::hlo
