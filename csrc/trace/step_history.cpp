#include "trace/step_history.h"

#include <algorithm>

#include "base/policy.h"
#include "ops/peers.h"

namespace torch_tpu::trace {

bool StepHistory::expects(const ops::Operation& collective, bool may_bring_weights) {
  if (!begun_ && !may_bring_weights) return false;
  const Digest key = Digest(collective.digest).add(collective.peers->key);
  if (current_.collectives.size() < policy::kCollectives) current_.collectives.insert(key);
  return repeating_ && std::ranges::any_of(recent_, [&](const Step& step) {
           return step.collectives.contains(key);
         });
}

void StepHistory::end_step(bool trusting) {
  if (current_.backward == Digest()) return;  // a second optimizer
  unfused_ = std::exchange(differed, false) ? unfused_ + 1 : 0;
  const bool repeats =
      std::ranges::find(recent_, current_.backward, &Step::backward) != recent_.end();
  doubt_ = std::clamp(doubt_ + (repeats ? -1 : 2), 0, policy::kMostDoubt);
  repeating_ =
      !current_.collectives.empty() && (trusting || (repeats && doubt_ < policy::kTooMuchDoubt));
  recent_.push_back(std::exchange(current_, {}));
  if (recent_.size() > policy::kRememberedSteps) recent_.pop_front();
  begun_ = false;
}

}  // namespace torch_tpu::trace
