#include "execution/thread_traces.h"

#include <map>

#include "base/policy.h"
#include "trace/snapshot.h"

namespace torch_tpu::execution {
namespace {

// Autograd runs every thread's backward pass on one thread of its own, so a pass is known by its
// task. It is null until the pass has met a pending value or recorded an op.
std::shared_ptr<Trace>& backward_trace(int64_t task, int device) {
  static auto& traces = *new std::map<std::pair<int64_t, int>, std::shared_ptr<Trace>>;
  if (traces.size() > policy::kBackwardPasses) traces.erase(traces.begin());
  return traces[{task, device}];
}

}  // namespace

const std::shared_ptr<Trace>& thread_trace(int device) {
  thread_local std::vector<std::shared_ptr<Trace>> traces;
  const size_t index = (2 * device) + (Snapshot::number() == 0 ? 0 : 1);
  if (traces.size() <= index) traces.resize(index + 1);
  std::shared_ptr<Trace>& trace = traces[index];
  if (!trace || trace->snapshot() != Snapshot::number())
    trace = Trace::make(device, Trace::Kind::Thread);
  return trace;
}

std::shared_ptr<Trace> choose_trace(Lock& lock, const Call& call) {
  const int device = call.device();
  const Origin& origin = call.origin;
  set_caller(kAnyThread);
  if (!origin.in_backward()) return thread_trace(device);
  std::shared_ptr<Trace> trace = backward_trace(origin.backward_task, device);
  if (trace && trace->kind() == Trace::Kind::Thread) {
    set_caller(trace->thread());
    return trace;
  }
  if (const Array* value = call.foreign_value(trace.get());
      value != nullptr && value->producer->trace->active()) {
    const std::shared_ptr<Trace> own =
        std::exchange(trace, value->producer->trace->shared_from_this());
    set_caller(trace->thread());
    if (own) flush(lock, *own, own->end());
  }
  if (!trace) trace = Trace::make(device, Trace::Kind::Backward);
  return backward_trace(origin.backward_task, device) = trace;
}

}  // namespace torch_tpu::execution
