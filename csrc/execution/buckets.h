// Lets graphs that differ only in sizes share code, by way of csrc/bounds.
#pragma once

#include "base/memo.h"
#include "base/policy.h"
#include "bounds/family.h"
#include "execution/program.h"

namespace torch_tpu::execution {

/// Set once the process has made one.
std::atomic<bool>& has_process_group();
/// Whether the sizes that an all-to-all brings have changed, as they do under a router.
std::atomic<bool>& routes_tokens();

/// It has locks of its own, and needs no other.
class Buckets {
 public:
  struct Verdict {
    /// If there are any, the positions at which to split. They part the ops that take no bounds
    /// from the rest.
    std::vector<size_t> splits;
    /// If set, the program has new code, and this is to be called once that is compiled.
    std::function<void()> keep;
  };

  struct Request {
    bool sizes_are_changing = false;
    /// If it is set, it is given the code of the next bucket of a size that grows.
    std::function<void(Code&)> foresee;
    Purpose purpose = Purpose::Run;
    /// If it is set, only graphs that have the same share code.
    const Digest* family = nullptr;
  };

  /// Gives `program` a bucket's code, unless it is to be exact or split.
  Verdict place(const graph::Graph& graph, graph::Lowered& lowered, Program& program,
                const Request& request);
  void clear();

 private:
  using Operations = std::vector<std::shared_ptr<const ops::Operation>>;

  struct Shared {
    std::shared_ptr<Code> code;
    ops::Packing packing;
  };
  struct Family {
    std::mutex mutex;
    bounds::Family sizes;
    std::map<const bounds::Bucket*, Shared> buckets;
    std::shared_ptr<std::atomic<int64_t>> launches = std::make_shared<std::atomic<int64_t>>();
  };
  /// Graphs of one shapeless hash whose structure has been new each time.
  struct Streak {
    int length = 0;
    Operations last;
  };

  /// It has no code if some instructions take no bounds. A result of each is then in `refused`.
  static Shared rewrite(const graph::Graph& graph, const graph::Lowered& lowered,
                        const bounds::Outline& outline, const bounds::Bucket& bucket,
                        Purpose purpose, hlo::Values& refused);
  static void foresee(Family& family, const bounds::Family::Place& place, const graph::Graph& graph,
                      const graph::Lowered& lowered, const bounds::Outline& outline,
                      const Request& request);

  /// It also gives the operations of the graph before, once a streak is long.
  std::pair<std::shared_ptr<Family>, Operations> enter(const graph::Graph& graph,
                                                       const Digest& structure,
                                                       const Digest& shapeless_hash);

  std::mutex mutex_;
  Memo<std::shared_ptr<Family>> families_{policy::kLoadedPrograms};  // by structure
  Memo<Streak> streaks_{policy::kFollowedPrograms};                  // by shapeless hash
};

}  // namespace torch_tpu::execution
