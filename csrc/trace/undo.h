// What becomes of a training step that cannot be launched: the tensors that it wrote get their
// earlier values back.
#pragma once

#include "trace/segment.h"
#include "trace/trace.h"

namespace torch_tpu::trace {

/// For each node, whether it is part of a training step: autograd has recorded it, it comes after
/// a backward pass has begun or lies at or after `from`, or it uses the result of such a node.
std::vector<bool> step_nodes(const Segment& segment, size_t from = SIZE_MAX);

/// Undoes the step in a trace that has met `error`. If memory ran out, a step stays that is smaller
/// than what follows it. A tensor larger than every input is then taken for the cause, and the
/// writes that need it are undone too, since they could never be read.
void undo_step(Trace& trace, const Error& error);

}  // namespace torch_tpu::trace
