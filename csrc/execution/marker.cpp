#include "execution/marker.h"

#include "base/interruption.h"
#include "execution/launch.h"
#include "runtime/events.h"
#include "runtime/runtime.h"

namespace torch_tpu::execution {

Marker::Marker(int device, bool timed) : device_(device) {
  Runtime::get().device(device);
  {
    const Lock lock = global_lock();
    for (const std::shared_ptr<Trace>& trace : Trace::active_on(device)) {
      if (trace->begin() < trace->end()) ends_.emplace_back(trace, trace->end());
    }
  }
  if (timed || ends_.empty()) launch();
}

Queue::Completion Marker::launch() {
  const EventScope events;
  Queue& queue = Runtime::get().device(device_).queue;
  Lock lock = global_lock();
  for (const auto& [known, end] : ends_) {
    const std::shared_ptr<Trace> trace = known.lock();
    if (trace && trace->begin() < end) flush_in_passing(lock, *trace, end);
  }
  if (!completion_.valid()) completion_ = queue.completion();
  return completion_;
}

bool Marker::reached() {
  return launch().wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void Marker::wait() {
  ++stats().host_syncs;
  const Queue::Completion completion = launch();
  if (!reached()) Runtime::get().device(device_).queue.await_collectives();
  wait_interruptibly(completion);
}

double Marker::milliseconds_until(Marker& later) {
  return std::chrono::duration<double, std::milli>(later.launch().get() - launch().get()).count();
}

}  // namespace torch_tpu::execution
