// When deferred collectives are launched, beside the reads and cuts that launch any work.
//
// Once all ranks have called a collective, each may count on its result, whatever the others do
// next. So a rank launches its own before it waits for another, and when it pauses.
#pragma once

#include "execution/launch.h"

namespace torch_tpu::execution {

struct WhichTraces {
  const Trace* spared = nullptr;
  const ops::Peers* group = nullptr;  // null stands for any
};
/// Launches the traces of `device` that have collectives.
void launch_collectives(Lock& lock, int device, WhichTraces which = {});
/// Launches a trace's collectives one at a time, which needs no large program.
void launch_collectives_unfused(Lock& lock, Trace& trace);

/// Has another thread do that if `trace` pauses. It needs the global lock.
void launch_collectives_in_a_pause(Trace& trace, std::chrono::milliseconds timeout);

/// The latest collective of a trace, which is to be a program of its own, and has not met the
/// others.
class PutOff {
 public:
  explicit PutOff(Trace& trace) : trace_(trace.weak_from_this()), end_(trace.collectives_end()) {}

  // These, and the functions below, take the lock themselves.
  bool is_launched() const;
  void launch() const;

 private:
  std::weak_ptr<Trace> trace_;
  size_t end_;
};

/// A step that repeats is launched here, where the same tensors are alive on every rank.
void after_optimizer_step(int device);
/// The same where the CPU will update the weights. It may be called on autograd's thread.
void before_optimizer_on_host(int device);

}  // namespace torch_tpu::execution
