// Some pending nodes, seen as one program: its arguments, its results and its digest.
#pragma once

#include <span>
#include <vector>

#include "graph/node.h"

namespace torch_tpu::graph {

/// Valid only until the graph's lock is given up, or another walk begins.
struct Cut {
  /// `selected` is in order, and holds the producer of each of its pending operands.
  explicit Cut(std::vector<Node*> selected);

  /// Set in Array::slot for an input, whose other bits then index `inputs` and not `values`.
  static constexpr uint32_t kInput = 1U << 31;

  std::vector<Node*> nodes;
  std::vector<Array*> inputs;
  std::vector<ops::Number> scalars;
  std::vector<uint32_t> scalar_slots;  // for each scalar of each node, its place in `scalars`
  std::vector<Array*> values;          // each result of each node; null if dropped
  std::vector<uint32_t> outputs;       // the values that something outside the cut refers to

  /// For each node, the digest of the nodes up to it. The outputs are not part of it.
  std::vector<Digest> digests;
  /// How many of the nodes reach to the last of a backward pass; 0 if this is no training step.
  size_t backward_end = 0;
  /// Those of its collectives, which are all of one group.
  std::shared_ptr<ops::Peers> peers;

  /// Where a node's result was written over an earlier value of the cut.
  struct Write {
    uint32_t node, value;
    uint32_t before;  // a slot
  };
  /// Those to tensors that had a value before the cut, if it has checks. They are in `digests`.
  std::vector<Write> checked_writes;

  /// All of them, in order.
  std::vector<Write> writes() const;
  bool updates_parameters() const;
  Array* at(uint32_t slot) const {
    return ((slot & kInput) != 0 ? inputs : values)[slot & ~kInput];
  }

  /// The same as `digests`, less all that may follow from sizes.
  std::vector<Digest> forms() const;
  /// References to the values at `indices`.
  std::vector<ArrayRef> hold(const std::vector<uint32_t>& indices) const;
  /// The nodes to unpin once the cut is running. Until then they stay alive.
  std::vector<Node*> pinned() const;

  /// Whether nothing but this cut refers to it.
  static bool private_to_cut(const Array& array) { return array.references == array.uses; }

 private:
  void add_checked_writes();
};

/// The pending nodes that `arrays` need, in order.
std::vector<Node*> ancestors(std::span<const ArrayRef> arrays);

}  // namespace torch_tpu::graph
