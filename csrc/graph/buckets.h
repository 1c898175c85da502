// Lets cuts that differ only in sizes share code. This is the graph's side of csrc/bounds.
#pragma once

#include "base/policy.h"
#include "bounds/family.h"
#include "graph/program.h"

namespace torch_tpu::graph {

/// Set once the process has made one.
std::atomic<bool>& has_process_group();

class Buckets {
 public:
  struct Verdict {
    /// If there are any, the indices of the nodes before which to cut. They part the ops that take
    /// no bounds from the rest.
    std::vector<size_t> cuts;
    /// If set, the program has new code, and this is to be called once that is compiled.
    std::function<void()> keep;
  };

  /// A padded program of other sizes that would serve the cut with the values that it returns.
  std::shared_ptr<Program> sibling(const Cut& cut, const Digest& form);
  bool knows(const Digest& form) { return siblings_.find(form) != nullptr; }
  void add_sibling(const Digest& form, std::shared_ptr<Program> program);

  /// Takes note of a launch.
  void count(Program& program);
  /// Whether it should be placed again, now that its family is better known.
  static bool outdated(const Program& program);

  /// Gives `program` a bucket's code, unless it is to be exact or cut.
  Verdict place(const Cut& cut, const Digest& form, Lowered& lowered, Program& program);

 private:
  struct Shared {
    std::shared_ptr<Code> code;
    ops::Packing packing;
  };
  struct Family {
    bounds::Family sizes;
    std::map<const bounds::Bucket*, Shared> buckets;
    std::shared_ptr<int64_t> launches = std::make_shared<int64_t>();
  };
  /// Cuts of one form whose structure has been new each time.
  struct Streak {
    int length = 0;
    std::vector<std::shared_ptr<const ops::Operation>> last;
  };

  std::vector<size_t> unsteady_nodes(const Cut& cut, const Digest& form, bool is_new);

  Memo<std::shared_ptr<Family>> families_{policy::kLoadedPrograms};  // by structure
  Memo<Variants> siblings_{policy::kFollowedPrograms};               // by form
  Memo<Streak> streaks_{policy::kFollowedPrograms};                  // by form
  int64_t exact_launches_in_a_row_ = policy::kSteadyLaunches;
};

}  // namespace torch_tpu::graph
