// Copies out of a segment all that its program depends on, so that the lock can be given up.
#pragma once

#include "trace/segment.h"

namespace torch_tpu::trace {

/// The graph has the segment's slots, and returns those in `outputs`.
graph::Graph to_graph(const Segment& segment, std::vector<graph::Slot> outputs);

}  // namespace torch_tpu::trace
