// Where to cut a trace that nobody reads: where a loop comes round, or at a bound. Every choice
// depends only on the stream of ops, so that equal iterations give equal programs.
#pragma once

#include <array>
#include <vector>

#include "trace/recording.h"
#include "trace/trace.h"

namespace torch_tpu::trace {

/// Each gives the positions at which segments end ahead of a call, in order. Usually none.
using SegmentRule = std::vector<size_t> (*)(Trace&, const Call&);

/// A training step begins, another loop comes round, or a bound is reached.
std::vector<size_t> ends_of_loops(Trace& trace, const Call& call);
/// A compiled graph is being called again as it was before.
std::vector<size_t> end_before_captured(Trace& trace, const Call& call);

/// Each is asked once the segments of those before it are launched.
inline constexpr std::array<SegmentRule, 2> kSegmentRules{ends_of_loops, end_before_captured};

/// Takes note of a call that is about to be recorded, after the segments that it ends.
void observe(Trace& trace, const Call& call);

/// Where an optimizer's step has ended, if a pending value needs nothing up to there, as a check of
/// the next batch does not. With it, the step's program would be another for each kind of batch.
std::optional<size_t> end_of_unneeded_step(const ArrayRef& value);

/// Whether a pending value should be computed alone, as the check of a mask at the start of a
/// forward pass is, and not with the activations so far.
bool is_aside(const ArrayRef& value);

}  // namespace torch_tpu::trace
