// Where to cut a trace that nobody reads: where a loop comes round, or at a bound. Every choice
// depends only on the stream of ops, so that equal iterations give equal programs.
#pragma once

#include <span>
#include <vector>

#include "graph/trace.h"
#include "graph/view.h"

namespace torch_tpu::graph {

/// The positions before which to cut, in order, ahead of an op on `operands`. Usually none.
std::vector<size_t> cuts_due(Trace& trace, std::span<const View> operands, const Origin& origin);

/// One more ahead of a compiled graph, if that is being called again as it was before.
std::optional<size_t> cut_before_captured(const Trace& trace, uint64_t form,
                                          std::span<const View> operands, const Origin& origin);

/// Whether a pending value should be computed alone, as the check of a mask at the start of a
/// forward pass is, and not with the activations so far.
bool is_aside(const ArrayRef& value);

/// Takes note of an op that is about to be recorded, after the cuts that were due.
void observe(Trace& trace, uint64_t form, std::span<const View> operands, const Origin& origin);

}  // namespace torch_tpu::graph
