// Which trace a call is recorded in. Both need the global lock.
#pragma once

#include "execution/launch.h"
#include "trace/recording.h"

namespace torch_tpu::execution {

const std::shared_ptr<Trace>& thread_trace(int device);

/// A backward pass that joins the trace of its forward pass first launches what it has recorded.
std::shared_ptr<Trace> choose_trace(Lock& lock, const Call& call);

}  // namespace torch_tpu::execution
