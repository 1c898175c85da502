// The parts that graphs are launched in: single ops, and the runs of them that were seen to repeat.
// It has a lock of its own, which it never holds during a compile.
#pragma once

#include <deque>
#include <unordered_map>

#include "execution/buckets.h"
#include "execution/schedule.h"
#include "execution/settling.h"
#include "graph/repeats.h"

namespace torch_tpu::execution {

class PartCache {
 public:
  /// Gives a graph's program. Unless the family is null, it may be padded.
  using Compile = std::function<std::shared_ptr<Program>(graph::Graph, const Digest* family)>;

  /// Compiles the parts that it lacks.
  std::shared_ptr<Schedule> schedule(graph::Graph graph, const Settling::Judgement& judgement,
                                     const Compile& compile);
  /// It changes when a graph may get a shorter schedule.
  uint64_t epoch() const { return epoch_; }
  void clear();

 private:
  struct Piece {
    size_t begin, end;
    std::shared_ptr<const Part> part;  // null for a single op that is new
  };

  /// At each place it takes the longest part that there is.
  std::vector<Piece> cut(const graph::Graph& graph);
  std::shared_ptr<const Part> find_single(const Digest& digest);
  std::shared_ptr<const Part> add_single(graph::Run& run, size_t node,
                                         const hlo::Dims& steady_sizes, const Compile& compile);
  std::optional<Digest> family_of(const graph::Graph& single, const hlo::Dims& steady_sizes);
  void learn(std::span<const graph::Graph* const> samples, const hlo::Dims& steady_sizes,
             const Compile& compile);
  /// Keeps a graph while there is something to learn, and gives all of them once they are enough.
  std::deque<graph::Graph> sample(graph::Graph graph, size_t new_ops);

  std::mutex mutex_;
  std::atomic<uint64_t> epoch_ = 0;
  Memo<std::shared_ptr<const Part>> exact_{2 * policy::kLoadedPrograms};
  Memo<std::shared_ptr<const Part>> padded_{policy::kPaddedPrograms};
  /// The sizes of each family of an op, with -1 for those that change.
  Memo<std::vector<hlo::Dims>> patterns_{policy::kLoadedPrograms};
  /// It has each beginning of a repeat too, with no part.
  std::unordered_map<Digest, std::shared_ptr<const Part>, Digest::Hash> repeats_;
  size_t repeat_count_ = 0;
  std::deque<graph::Graph> samples_;
};

}  // namespace torch_tpu::execution
