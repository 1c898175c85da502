// The errors that launches have found, until each thread that they concern has been told.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/error.h"
#include "runtime/threads.h"

namespace torch_tpu::runtime {

/// The threads that a launch concerns: its own, and those that have used what it made.
class Audience {
 public:
  explicit Audience(ThreadId owner) : waiting_{owner} {}

  bool includes(ThreadId thread) const;
  void add(ThreadId thread);

 private:
  friend class Faults;
  bool awaits(ThreadId thread) const;

  std::vector<ThreadId> waiting_, told_;
};

struct FailedLaunch : Error {
  FailedLaunch(const Error& error, uint64_t launch) : Error(error), number(launch) {}
  uint64_t number;
};

inline bool is_of_a_launch(const Error& error) {
  return dynamic_cast<const FailedLaunch*>(&error) != nullptr;
}

class Faults {
 public:
  /// A thread hears only the first of the errors that it finds between two reads.
  void add(const Error& error, uint64_t launch, Audience audience);
  /// `thread` has used a value from `source`.
  void share(const Provenance& source, ThreadId thread);

  bool any_due_to(ThreadId thread) const;
  /// Each throws the first that is due, as a FailedLaunch: to `thread`; to it or to threads that
  /// ended before anyone was told; or to anyone, if nobody has been told.
  void throw_own(ThreadId thread);
  void throw_own_or_orphaned(ThreadId thread);
  void throw_untold();

 private:
  struct Fault {
    Error error;
    uint64_t launch;
    Audience audience;
  };

  void throw_first(ThreadId thread, const auto& is_due);

  std::vector<Fault> faults_;
};

/// They count the failed launches that this thread has heard of. Its code had by then gone past the
/// op at fault.
void note_failure();
uint64_t failure_count();

/// Stands for one call of an optimizer's `step`. An optimizer counts its steps on the host, so it
/// must hear of one whose writes were undone.
using StepTicket = uint64_t;

void note_undone(std::span<const StepTicket> steps);
bool any_undone();
std::vector<StepTicket> take_undone();

}  // namespace torch_tpu::runtime
