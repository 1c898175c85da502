// Runs of nodes that come again, in one graph or in several.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "graph/graph.h"

namespace torch_tpu::graph {

/// Consecutive nodes of a graph, which grow one at a time. Equal runs have equal digests, wherever
/// they lie and whatever their inputs are.
class Run {
 public:
  explicit Run(const Graph& graph);

  /// Makes it empty, in front of that node.
  void restart(size_t begin);
  const Digest& extend();
  /// The two together. It gives the last digest.
  const Digest& cover(size_t begin, size_t end);

  size_t end() const { return end_; }
  /// The graph's slots, in the order of their first use. Each operand of the first node has a place
  /// of its own, so that a single op is one program, whichever of its operands are the same.
  const std::vector<Slot>& inputs() const { return inputs_; }
  const std::vector<Slot>& results() const { return results_; }
  /// The places among `results` of those that the graph needs afterwards.
  std::vector<Slot> needed() const;
  /// The run by itself, with a scalar of its own for each use of one.
  Graph graph(std::vector<Slot> outputs) const;

 private:
  struct Mark {
    uint64_t run = 0;  // `local` holds only in this one
    Slot local = 0;
    size_t used_until = 0;
  };
  size_t index(Slot slot) const {
    return is_input(slot) ? slot & ~kInput : graph_.inputs.size() + slot;
  }

  const Graph& graph_;
  std::vector<Mark> marks_;
  uint64_t run_ = 0;
  size_t begin_ = 0, end_ = 0;
  Digest digest_;
  std::vector<Slot> inputs_, results_;
};

/// Tiles the samples with runs that occur at least `fewest` times, and gives those of several
/// nodes, as graphs. The one that spares most launches comes first. Only operations that `may_join`
/// are in any.
std::vector<Graph> find_repeats(std::span<const Graph* const> samples, size_t fewest,
                                const std::function<bool(const ops::Operation&)>& may_join);

}  // namespace torch_tpu::graph
