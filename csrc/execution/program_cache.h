// The programs that are ready to launch, and how often they are. It needs the global lock.
#pragma once

#include "base/memo.h"
#include "base/policy.h"
#include "execution/bookkeeping.h"
#include "execution/program.h"
#include "execution/settling.h"

namespace torch_tpu::execution {

/// Programs of the same nodes, which return different values or assume different scalars.
class Variants {
 public:
  std::shared_ptr<Program> find(const Segment& segment, bool only_outputs = false) const;
  void insert(std::shared_ptr<Program> program);
  const Program& latest() const { return *programs_.front(); }

 private:
  std::vector<std::shared_ptr<Program>> programs_;
};

class ProgramCache {
 public:
  std::shared_ptr<Program> find(const Segment& segment);
  /// A padded program of other sizes that would serve the segment with the values that it returns.
  std::shared_ptr<Program> sibling(const Segment& segment);
  /// Where a training segment begins with a step that is compiled already, and goes on with
  /// metrics, say, the position at which that step ends. It begins another walk.
  std::optional<size_t> known_step_end(const Segment& segment);
  void insert(const Digest& digest, const std::shared_ptr<Program>& program);

  void count_launch(Program& program);
  bool sizes_are_changing() const { return exact_launches_in_a_row_ < policy::kSteadyLaunches; }
  /// Whether a program that is padded or in parts should be made again, now that its loop is better
  /// known.
  bool outdated(const Program& program);
  bool deserves_exact_code(const Segment& segment);
  void note_too_large_to_pad(const Digest& digest) { too_large_to_pad_.insert(digest, true); }
  /// Whether its program may depend on its scalars' values.
  bool may_assume(const Segment& segment);
  void forget_sizes();

  /// Has the next program of that digest be made in another way than in parts.
  void note_failed_in_parts(const Digest& digest) { in_parts_[digest] = {.has_failed = true}; }
  bool take_failure_in_parts(const Digest& digest);
  void forget_schedules() { in_parts_.clear(); }
  Settling settling;
  Bookkeeping bookkeeping;

  /// What the last program of a segment with collectives returned, whether or not that serves it.
  std::vector<graph::Slot> joint_outputs(const Segment& segment);
  /// The keys of the segments for which the ranks could not make one program.
  Memo<bool> unfusable{policy::kFollowedPrograms};
  /// The joint families that have been launched outside training.
  Memo<bool> inferred{policy::kFollowedPrograms};

 private:
  struct InParts {
    std::shared_ptr<Program> program;
    bool has_failed = false;
  };

  Memo<InParts> in_parts_{policy::kSchedules};
  Memo<Variants> exact_{policy::kLoadedPrograms};
  Memo<Variants> padded_{policy::kPaddedPrograms};
  Memo<Variants> siblings_{policy::kFollowedPrograms};  // by shapeless hash
  Memo<bool> too_large_to_pad_{policy::kFollowedPrograms};
  /// Those of all the programs of one shapeless hash.
  Memo<std::vector<std::map<uint32_t, ops::Number>>> assumptions_{policy::kFollowedPrograms};
  int64_t exact_launches_in_a_row_ = policy::kSteadyLaunches;
};

}  // namespace torch_tpu::execution
