// The work in flight on one device, and the errors that it has found.
#pragma once

#include <chrono>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "pjrt/buffer.h"
#include "runtime/faults.h"

namespace torch_tpu::runtime {

class Queue {
 public:
  struct Task {
    pjrt::Event done;
    std::shared_ptr<const std::string> name;  // says what failed, if it does
    pjrt::Buffer flag;                        // if there is one, it selects among `faults`
    std::shared_ptr<const std::vector<Error>> faults;
    /// Destroying a donated buffer can wait for the launch that took it, so they are kept till
    /// then.
    std::vector<pjrt::Buffer> donated;
    /// Of work with collectives, which never ends if another rank has gone.
    std::optional<std::chrono::milliseconds> timeout;
    Audience audience{kAnyThread};
    /// These optimizer steps have written nothing if one of the first `step_faults` is found.
    std::vector<StepTicket> steps;
    int32_t step_faults = 0;
    /// Of work in several launches, those in front of `done`.
    std::vector<pjrt::Event> earlier;
  };

  /// Gives one more than the task's number.
  uint64_t push(Task task);
  /// Has `thread` told of an error that no task has found.
  void post(const Error& error, ThreadId thread);
  /// `thread` is to hear of the errors behind a value from `source`.
  void share(const Provenance& source, ThreadId thread);

  /// Waits until little is in flight, so that the host cannot run far ahead and fill the memory.
  void throttle();
  /// Waits for the work that has checks or collectives, and throws the first error that is due
  /// to the caller. After a timeout it lets a buffer through that is `wanted` and was computed.
  /// Work from number `until` on is left to a later call.
  void report(const pjrt::Buffer* wanted, uint64_t until = UINT64_MAX);
  /// The same for a thread's work up to some point.
  void verify(const Provenance& work);
  /// The same, after waiting for all work. It also throws for threads that have ended.
  void drain();
  /// The same for any thread.
  void finish();
  /// These two leave the work's errors to a later report, and throw only for a timeout.
  void await_collectives();
  void await_all();

  /// The time at which the work that is now in flight has finished.
  using Completion = std::shared_future<std::chrono::steady_clock::time_point>;
  Completion completion();

 private:
  struct Work : Task {
    uint64_t number = 0;
    pjrt::Event flag_copied;
    int32_t flag_value = 0;
    std::optional<Error> timed_out;  // under the queue's mutex

    std::optional<Error> wait() const;
  };

  void retire_before(uint64_t number, std::unique_lock<std::mutex>& lock);
  /// Whether the oldest work has timed out, and is still not done.
  bool stuck() const;

  std::mutex mutex_;
  std::deque<std::shared_ptr<Work>> in_flight_;
  uint64_t pushed_ = 0;
  uint64_t checked_until_ = 0;
  uint64_t collectives_until_ = 0;
  Faults faults_;
};

}  // namespace torch_tpu::runtime
