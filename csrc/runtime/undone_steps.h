// An optimizer counts its steps on the host, so it must hear of one whose writes were undone.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace torch_tpu::runtime {

/// Stands for one call of an optimizer's `step`.
using StepTicket = uint64_t;

void note_undone(std::span<const StepTicket> steps);
bool any_undone();
std::vector<StepTicket> take_undone();

}  // namespace torch_tpu::runtime
