// Hands one compiled program to the plugin, and gives its outputs their buffers.
#pragma once

#include "execution/program.h"
#include "trace/trace.h"

namespace torch_tpu::execution {

/// Waits, without the lock, for the inputs that will be read on the host to be padded anew. Returns
/// whether it did, after which the segment is no longer valid.
bool await_moved_inputs(Lock& lock, const Program& program, const Segment& segment, int device);

/// It gives the lock up, and the segment is then no longer valid. The first `steps` of the trace's
/// optimizer steps are part of the segment. If it throws with its inputs intact, the nodes stay
/// pending. Returns whether it had to unload all programs to make room.
bool submit(Lock& lock, Program& program, const Segment& segment, Trace& trace, size_t steps);

}  // namespace torch_tpu::execution
