// Launching a segment that has collectives: as one program if all ranks have the same, and else in
// parts, down to a program for each collective. Different programs may not share a collective.
#pragma once

#include "execution/preparation.h"

namespace torch_tpu::execution {

/// Lets one thread at a time launch a device's collectives. That thread may take it again.
class CollectivesTurn {
 public:
  CollectivesTurn(Lock& lock, Device& device);
  CollectivesTurn(CollectivesTurn&&) = delete;
  ~CollectivesTurn();

 private:
  Device& device_;
  ThreadId before_;
};

/// The state of one rank's attempts at one segment.
class JointLaunch {
 public:
  /// With none of these, the segment is to be selected and tried again.
  struct Outcome {
    std::shared_ptr<Program> launched;
    std::vector<size_t> splits;   // the positions at which to launch it in parts
    std::vector<ArrayRef> apart;  // what to compute first, by a program of this rank's own
  };

  explicit JointLaunch(Trace& trace) : trace_(trace) {}

  /// It gives the lock up, and the segment is then no longer valid. `steps` is as for an Executor.
  Outcome attempt(Lock& lock, const Segment& segment, size_t steps);

 private:
  std::optional<Outcome> before_meeting(const Segment& segment, size_t steps) const;
  Outcome launch_lone(Lock& lock, const Segment& segment, size_t steps);
  Outcome propose(Lock& lock, const Segment& segment, size_t steps);
  /// Shares what each rank needs of the program. It gives no terms if the ranks cannot agree.
  std::optional<Terms> negotiate(Lock& lock, const Segment& segment);

  Trace& trace_;
  std::optional<Terms> terms_;  // until the program is made
  bool negotiated_ = false, awaited_tier_ = false;
  std::vector<ArrayRef> held_;  // so that the segment stays the same while the lock is away
};

/// The positions before and after each collective among `nodes`.
std::vector<size_t> around_collectives(std::span<Node* const> nodes);

/// Gives the results of the trace's collectives an error. Launched later, they would meet others.
void abandon_collectives(Trace& trace, const Error& error);

}  // namespace torch_tpu::execution
