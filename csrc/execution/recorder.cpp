#include "execution/recorder.h"

#include <algorithm>
#include <map>

#include "execution/dry_run.h"
#include "execution/executor.h"
#include "execution/joint_launch.h"
#include "execution/launch.h"
#include "execution/transfers.h"
#include "trace/capture.h"
#include "trace/segment_ends.h"

namespace torch_tpu::execution {
namespace {

// Autograd runs every thread's backward pass on one thread of its own, so a pass is known by its
// task. It is null until the pass has met a pending value or recorded an op.
std::shared_ptr<Trace>& backward_trace(int64_t task, int device) {
  static auto& traces = *new std::map<std::pair<int64_t, int>, std::shared_ptr<Trace>>;
  if (traces.size() > policy::kBackwardPasses) traces.erase(traces.begin());
  return traces[{task, device}];
}

// A sharded model's backward pass begins with a gather, which uses no value of its forward pass.
std::shared_ptr<Trace> first_backward_trace(int device) {
  for (const std::shared_ptr<Trace>& trace : Trace::active_on(device)) {
    if (trace->kind() == Trace::Kind::Thread && trace->steps.under_way() &&
        !has_ended(trace->thread())) {
      return trace;
    }
  }
  return Trace::make(device, Trace::Kind::Backward);
}

// A backward pass that joins the trace of its forward pass first launches what it has recorded.
std::shared_ptr<Trace> choose_trace(Lock& lock, const Call& call) {
  const int device = call.device();
  const Origin& origin = call.origin;
  set_caller(kAnyThread);
  if (!origin.in_backward()) return Trace::of_this_thread(device);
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
    if (own) {
      flush(lock, *own, own->end());
      trace->unverified_until = std::max(trace->unverified_until, own->unverified_until);
    }
  }
  if (!trace) {
    trace = first_backward_trace(device);
    set_caller(trace->thread());
  }
  return backward_trace(origin.backward_task, device) = trace;
}

// An optimizer may step in a hook of a backward pass.
Trace& optimizers_trace(int device, const Origin& origin) {
  Trace* pass = origin.in_backward() ? backward_trace(origin.backward_task, device).get() : nullptr;
  return pass != nullptr ? *pass : *Trace::of_this_thread(device);
}

// Computes what the call needs from other traces, and waits while another thread launches this one.
void await_operands(Lock& lock, Device& device, const Trace& trace, const Call& call) {
  while (true) {
    device.launched.wait(lock, [&] { return device.launching != &trace; });
    Array* value = call.foreign_value(&trace);
    if (value == nullptr) return;
    materialize(lock, ArrayRef(value));
  }
}

void admit(const Call& call, const Device& device) {
  Executor& executor = *Executor::current();
  for (const auto views : {call.operands, call.results}) {
    for (const View& view : views) {
      executor.check_fits(view, device);
      executor.touch(*view.storage);
    }
  }
}

// Launches the segments that the call ends, and then has `add_nodes` record it.
void take(const Call& call, const auto& add_nodes) {
  if (const Capture* capture = Capture::current()) {
    const Lock lock = global_lock();
    if (call.foreign_value(&capture->trace()) != nullptr)
      Capture::forbid("uses a tensor that it was not given");
    add_nodes(Recording(capture->trace(), capture->origin(call.origin.site)));
    return;
  }
  Device& device = Runtime::get().device(call.device());
  const EventScope events;
  const EagerMode mode = eager_mode().load(std::memory_order_relaxed);
  {
    Lock lock = global_lock();
    admit(call, device);
    const std::shared_ptr<Trace> trace = choose_trace(lock, call);
    for (const SegmentRule rule : kSegmentRules) {
      for (size_t position : rule(*trace, call)) flush(lock, *trace, position);
    }
    await_operands(lock, device, *trace, call);
    observe(*trace, call);
    add_nodes(Recording(*trace, call.origin));
    if (mode != EagerMode::DeferAndFuse) flush(lock, *trace, trace->end());
  }
  if (mode == EagerMode::DeferNeverAndLaunchBlocking) device.queue.drain();
}

void run_alone(Lock& lock, Trace& trace, const std::shared_ptr<const ops::Operation>& operation,
               const Call& call) {
  await_operands(lock, Runtime::get().device(call.device()), trace, call);
  const ArrayRef value = Recording(trace, call.origin).read(call.operands[0]);
  materialize(lock, value);
  const std::shared_ptr<Trace> own = Trace::make(call.device(), Trace::Kind::Alone);
  const Origin outside;
  const ArrayRef computed(
      Recording(*own, outside).add(operation, std::array{value.get()}, {}).results[0]);
  flush(lock, *own, own->end());
  call.results[0].storage->assign(computed.get());
}

}  // namespace

void check_fits(const View& view) {
  const Device& device = Runtime::get().device(view.storage->device());
  const Lock lock = global_lock();
  Executor::current()->check_fits(view, device);
}

void record(const std::shared_ptr<const ops::Operation>& operation, std::span<const View> operands,
            std::span<const Scalar> scalars, std::span<const View> results, const Origin& origin) {
  const Call call{operation.get(), operation->shapeless_hash, operands, results, origin};
  take(call, [&](const Recording& recording) { recording.apply(operation, call, scalars); });
}

void copy(const View& to, const View& from, const Origin& origin) {
  const Digest kind = Digest().add(to.sizes.size()).add(static_cast<uint64_t>(to.dtype));
  take({nullptr, kind.high, {&from, 1}, {&to, 1}, origin},
       [&](const Recording& recording) { recording.copy(to, from); });
}

std::optional<PutOff> collective(const std::shared_ptr<const ops::Operation>& operation,
                                 const View& operand, const View& result, Origin origin,
                                 Fusing fusing) {
  Capture::forbid("has a collective");
  const Call call{operation.get(), operation->shapeless_hash, {&operand, 1}, {&result, 1}, origin};
  const EventScope events;
  Lock lock = global_lock();
  Executor::current()->touch(*operand.storage);
  const std::shared_ptr<Trace> trace = choose_trace(lock, call);
  const bool promised = fusing == Fusing::Promised;
  const bool expected = fusing != Fusing::Never && !promised &&
                        (fusing == Fusing::Likely ||
                         trace->steps.expects(*operation, fusing == Fusing::AlsoBeforeSteps)) &&
                        eager_mode() == EagerMode::DeferAndFuse;
  origin.alone &=
      !promised && !expected && eager_mode() == EagerMode::DeferAndFuse && !in_dry_run();
  const bool deferred = promised || expected || origin.alone;
  // A device's collectives keep their order, so they are all in one trace.
  launch_collectives(lock, call.device(), {.spared = deferred ? trace.get() : nullptr});
  if (fusing != Fusing::Never) trace->fusing = fusing;
  if (!deferred) {
    run_alone(lock, *trace, operation, call);
    return std::nullopt;
  }
  {
    const Unlocked unlocked(lock);
    record(operation, call.operands, {}, call.results, origin);
  }
  if (!promised) launch_collectives_in_a_pause(*trace, operation->peers->timeout);
  return origin.alone ? std::optional(PutOff(*trace)) : std::nullopt;
}

bool collective_aside(const std::shared_ptr<const ops::Operation>& operation, const View& operand,
                      const View& result, const std::function<bool(bool)>& agree) {
  const Origin outside;
  const Call call{operation.get(), operation->shapeless_hash, {&operand, 1}, {&result, 1}, outside};
  Device& device = Runtime::get().device(call.device());
  const EventScope events;
  Lock lock = global_lock();
  std::optional<CollectivesTurn> turn;
  const auto is_free = [&] { return device.meeting == kAnyThread; };
  if (device.launched.wait_for(lock, policy::kMessagePatience, is_free)) turn.emplace(lock, device);
  if (const Unlocked unlocked(lock); !agree(turn.has_value())) return false;
  run_alone(lock, *Trace::make(call.device(), Trace::Kind::Alone), operation, call);
  return true;
}

std::optional<size_t> begin_optimizer_step(int device, const Origin& origin, StepTicket ticket) {
  Lock lock = global_lock();
  if (in_dry_run() || Capture::current() != nullptr) return std::nullopt;
  Trace& trace = optimizers_trace(device, origin);
  // Guards cover the checks up to a backward pass. Gradients from forward mode, or from inside a
  // compiled graph, have none.
  if (trace.has_checks() && trace.history.backward_end <= trace.begin() &&
      !trace.history.in_forward && !origin.in_backward() && !trace.has_collectives()) {
    const Unlocked unlocked(lock);
    await_checks(device);
  }
  trace.optimizer_steps.push_back({trace.end(), trace.end() + 1, ticket});
  return trace.end();
}

void end_optimizer_step(int device, const Origin& origin, size_t begin, StepTicket ticket,
                        bool makes_state) {
  const Lock lock = global_lock();
  Trace& trace = optimizers_trace(device, origin);
  std::erase_if(trace.optimizer_steps, [&](const auto& step) { return step.ticket == ticket; });
  if (trace.end() > std::max(begin, trace.begin()))
    trace.optimizer_steps.push_back({begin, trace.end(), ticket, true, makes_state});
}

}  // namespace torch_tpu::execution
