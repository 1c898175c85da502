// What becomes of a training step that cannot be launched: the tensors that it wrote get their
// earlier values back.
#pragma once

#include "trace/segment.h"
#include "trace/trace.h"

namespace torch_tpu::trace {

/// For each node, whether it is part of a training step: autograd has recorded it, it comes after
/// a backward pass has begun or lies at or after `from`, or it uses the result of such a node.
std::vector<bool> step_nodes(const Segment& segment, size_t from = SIZE_MAX);

/// For each value, whether it is to be Array::doubtful. `has_other_checks` says that the segment
/// may have checks which are not its training step's.
std::vector<bool> doubtful_values(const Segment& segment, bool has_other_checks);

/// Where the last update of weights ends that `nodes` hold in front of their own training step, or
/// else 0. Its gradients were launched before, so what fails after it is not its fault.
size_t end_of_earlier_steps(const Trace& trace, std::span<Node* const> nodes);

/// Undoes the step in a trace that has met `error`. If an earlier launch found it, the whole trace
/// is the rest of that step. If memory ran out, a step stays that is smaller than what follows it.
/// A tensor larger than every input is then taken for the cause, and the writes that need it are
/// undone too, since they could never be read.
void undo_step(Trace& trace, const Error& error);

}  // namespace torch_tpu::trace
