#include "execution/deferral.h"

#include <algorithm>
#include <iostream>

#include "base/interruption.h"
#include "execution/dry_run.h"
#include "execution/joint_launch.h"
#include "trace/capture.h"

namespace torch_tpu::execution {
namespace {

// A thread that waits for the device has not paused.
bool is_busy(Device& device) {
  return device.meeting != kAnyThread ||
         device.queue.completion().wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

void watch(const std::weak_ptr<Trace>& watched, std::chrono::milliseconds patience) {
  const EventScope events;
  Lock lock = global_lock();
  const std::shared_ptr<Trace> trace = watched.lock();
  if (!trace) return;
  Device& device = Runtime::get().device(trace->device());
  const auto progress = [&] { return trace->end() + device.meetings; };
  for (uint64_t seen = progress();
       !device.launched.wait_for(lock, patience, [&] { return !trace->has_collectives(); });) {
    const uint64_t before = std::exchange(seen, progress());
    if (before != seen || is_busy(device) || in_dry_run()) continue;
    try {
      launch_collectives_unfused(lock, *trace);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the trace's thread is told
    } catch (const std::exception&) {
      break;  // from Python, which the trace's own thread will call again
    }
  }
  trace->watched = false;
}

void end_training_step(Lock& lock, Trace& trace) {
  const bool was_repeating = trace.steps.repeating();
  const int unfused = trace.steps.unfused();
  trace.steps.end_step(in_dry_run() && !is_planning());
  if (unfused < policy::kUnfusedSteps && trace.steps.unfused() == policy::kUnfusedSteps) {
    std::cerr << str("torch_tpu: the ranks have differed in each of the last ",
                     policy::kUnfusedSteps,
                     " steps, so each collective is a program of its own, which is slower. Give "
                     "all ranks the same ops and sizes, and read values after the optimizer's "
                     "step.\n");
  }
  if (trace.fusing != Fusing::Promised && (was_repeating || trace.steps.repeating()))
    flush(lock, trace, trace.end());
}

}  // namespace

void launch_collectives(Lock& lock, int device, WhichTraces which) {
  const auto is_wanted = [&](const Node* node) {
    return node->operation->peers.get() == which.group;
  };
  for (const std::shared_ptr<Trace>& trace : Trace::active_on(device)) {
    if (trace.get() == which.spared || !trace->has_collectives()) continue;
    if (which.group == nullptr || std::ranges::any_of(trace->nodes_before(SIZE_MAX), is_wanted))
      flush(lock, *trace, trace->end());
  }
}

void launch_collectives_unfused(Lock& lock, Trace& trace) {
  const CollectivesTurn turn(lock, Runtime::get().device(trace.device()));
  for (size_t position : around_collectives(trace.nodes_before(trace.end())))
    flush(lock, trace, position);
}

void launch_collectives_in_a_pause(Trace& trace, std::chrono::milliseconds timeout) {
  if (in_dry_run() || std::exchange(trace.watched, true)) return;
  // A pause is noticed within twice the patience.
  const auto patience = std::min(policy::kLongestDeferral, timeout / 4);
  detach([watched = trace.weak_from_this(), patience] { watch(watched, patience); });
}

bool PutOff::is_launched() const {
  const Lock lock = global_lock();
  const std::shared_ptr<Trace> trace = trace_.lock();
  return !trace || trace->begin() >= end_;
}

void PutOff::launch() const {
  const EventScope events;
  Lock lock = global_lock();
  if (const std::shared_ptr<Trace> trace = trace_.lock(); trace && trace->begin() < end_)
    flush(lock, *trace, end_);
}

void after_optimizer_step(int device) {
  const EventScope events;
  Lock lock = global_lock();
  if (Capture::current() != nullptr) return;
  end_training_step(lock, *Trace::of_this_thread(device));
}

void before_optimizer_on_host(int device) {
  const EventScope events;
  Lock lock = global_lock();
  for (const std::shared_ptr<Trace>& trace : Trace::active_on(device)) {
    if (trace->steps.under_way()) end_training_step(lock, *trace);
  }
}

}  // namespace torch_tpu::execution
