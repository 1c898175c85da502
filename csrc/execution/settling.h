// Whether the programs of a loop settle. One that is new at every step is never worth its compile,
// and neither is one that is very long, so these are launched in parts. It needs the global lock.
#pragma once

#include <deque>

#include "base/memo.h"
#include "base/policy.h"
#include "execution/choice.h"
#include "execution/program.h"

namespace torch_tpu::execution {

class Settling {
 public:
  enum class Verdict : uint8_t { Whole, Changing, TooLong };
  struct Judgement {
    Verdict verdict = Verdict::Whole;
    /// In order, the sizes that most of its loop's programs have.
    hlo::Dims steady_sizes;
  };

  /// For a segment that has no program. The counts of launches decide, and no clock does.
  Judgement judge(const Segment& segment);
  /// The segment that was judged to be whole has got this program.
  void note_whole(const Program& program);
  /// Counts a launch in parts.
  void count_launch(const Digest& shapeless_hash);
  /// Whether programs of that hash should be whole from now on.
  bool has_settled(const Digest& shapeless_hash);

 private:
  struct Step {
    Digest shapeless_hash;
    hlo::Dims sizes;
    std::shared_ptr<std::atomic<int64_t>> launches;  // of a whole program's family
    std::weak_ptr<Code> code;
  };
  /// Segments that are made of much the same kinds of op.
  struct Loop {
    std::vector<uint64_t> kinds;  // in order, of the segment that had most
    std::deque<Step> steps;
    bool is_changing = false;

    hlo::Dims steady_sizes() const;
    /// Whether many of its programs have run only once.
    bool keeps_changing() const;
  };
  struct Visits {
    int64_t total = 0, recent = 0, since = 0;
    bool settled = false;
  };

  Loop& loop_of(std::vector<uint64_t> kinds);

  std::deque<Loop> loops_;  // the latest first
  Memo<Visits> visits_{policy::kPaddedPrograms};
  int64_t launches_ = 0;
  Digest last_launched_;
  int streak_ = 0;  // of its launches
};

std::atomic<Choice>& parting();

}  // namespace torch_tpu::execution
