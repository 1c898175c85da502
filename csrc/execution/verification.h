// Holds back an update of weights until the checks of the launches behind it have passed. A guard
// in a program covers only that program's checks.
#pragma once

#include "execution/program.h"
#include "runtime/runtime.h"
#include "trace/trace.h"

namespace torch_tpu::execution {

/// Whether it is part of a training step that writes its weights in a later launch.
bool leaves_its_update(const Segment& segment, const Trace& trace);

/// The launches behind a training step's inputs whose checks it must answer for, such as those that
/// prepared its batch.
std::vector<Provenance> inherited_checks(const Trace& trace, const Segment& segment);

/// Has the step in `trace` hear of that source's errors, and wait for them before its update.
void answer_for(const Provenance& source, Trace& trace, Device& device);

bool may_update(const Segment& segment, const Trace& trace);

/// Waits for the launches below Trace::unverified_until, without the lock, and throws their error.
void verify_earlier_launches(Lock& lock, Trace& trace, Device& device);

/// The same for the thread's traces on all devices, during a backward pass. No guard reaches from
/// one device to another, so the pass must fail before a gradient does.
void verify_steps_of(Lock& lock, ThreadId thread);

/// Whether it holds an update that would have waited for the checks of that launch.
bool has_update_behind(const Trace& trace, uint64_t launch);

}  // namespace torch_tpu::execution
