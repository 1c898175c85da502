// Running pending work: finding or compiling its program, donating, and launching.
// These functions may give the lock up for a while. If they throw, a training step is undone, and
// the nodes stay pending in a trace of their own, from which a later read takes only what it needs.
#pragma once

#include "execution/program.h"
#include "trace/trace.h"

namespace torch_tpu::execution {

/// Launches the nodes of `trace` before `position`.
void flush(Lock& lock, Trace& trace, size_t position);
/// The same for a caller that needs none of the values, and so leaves an error to the trace's
/// thread.
void flush_in_passing(Lock& lock, Trace& trace, size_t position);

/// As Queue::report, for a read. An error is thrown only once, so the update that it would have
/// stopped is undone now. Call it without the lock.
void report_faults(int device, const pjrt::Buffer* wanted, uint64_t until = UINT64_MAX);

/// Launches what it takes for `array` to have a buffer or an error.
void materialize(Lock& lock, const ArrayRef& array);
/// The same, and nothing else.
void materialize_alone(Lock& lock, const ArrayRef& array);

}  // namespace torch_tpu::execution
