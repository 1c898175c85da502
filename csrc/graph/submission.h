// Hands one compiled program to the plugin, and gives its outputs their buffers.
#pragma once

#include "graph/program.h"
#include "graph/trace.h"

namespace torch_tpu::graph {

/// Waits, without the lock, for the inputs that will be read on the host to be padded anew. Returns
/// whether it did, after which the cut is no longer valid.
bool await_moved_inputs(Lock& lock, const Program& program, const Cut& cut, int device);

/// It gives the lock up, and the cut is then no longer valid. The first `steps` of the trace's
/// optimizer steps are part of the cut. If it throws with its inputs intact, the nodes stay
/// pending.
void submit(Lock& lock, const std::shared_ptr<Program>& program, const Cut& cut, Trace& trace,
            size_t steps);

}  // namespace torch_tpu::graph
