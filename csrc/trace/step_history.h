// Whether one thread's training steps repeat, and with which collectives.
//
// It only chooses which collectives are deferred. Ranks that choose differently still meet.
#pragma once

#include <deque>
#include <unordered_set>

#include "trace/node.h"

namespace torch_tpu::trace {

class StepHistory {
 public:
  void observe(const ops::Operation* operation, const Origin& origin) {
    begun_ |= origin.taped || origin.in_backward();
    // Only a collective that is deferred comes here, and that must not make the step another.
    if (operation != nullptr && !operation->peers && origin.in_backward())
      current_.backward.add(operation->digest);
  }

  /// Takes note of a collective, and says whether the steps before have led to expect it. Between
  /// steps, only one that may bring weights is: a sum there is a metric, which one rank reads.
  bool expects(const ops::Operation& collective, bool may_bring_weights);

  /// Call it after an optimizer's step. With `trusting`, the first step is taken to repeat.
  void end_step(bool trusting);
  /// Whether a step with collectives has begun, to which a backward pass on the device belongs.
  bool under_way() const { return begun_ && !current_.collectives.empty(); }
  bool repeating() const { return repeating_; }

  /// Set on a first rank when the others are found to have another program in this step.
  bool differed = false;
  /// Of how many steps in a row that has been true.
  int unfused() const { return unfused_; }

 private:
  struct Step {
    Digest backward;
    std::unordered_set<Digest, Digest::Hash> collectives;
  };

  Step current_;
  std::deque<Step> recent_;
  int unfused_ = 0, doubt_ = 0;
  bool begun_ = false, repeating_ = false;
};

}  // namespace torch_tpu::trace
