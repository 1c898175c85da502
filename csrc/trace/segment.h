// Some pending nodes, seen as one program: its arguments, its results and its digest.
#pragma once

#include <span>
#include <vector>

#include "graph/graph.h"
#include "trace/node.h"

namespace torch_tpu::trace {

/// Valid only until the global lock is given up, or another walk begins.
struct Segment {
  /// `selected` is in order, and holds the producer of each of its pending operands.
  explicit Segment(std::vector<Node*> selected);

  // Array::slot says, as a graph::Slot, where each array is in `inputs` or `values`.
  std::vector<Node*> nodes;
  std::vector<Array*> inputs;
  std::vector<ops::Number> scalars;
  std::vector<uint32_t> scalar_slots;  // for each scalar of each node, its place in `scalars`
  std::vector<Array*> values;          // each result of each node; null if dropped
  std::vector<uint32_t> outputs;       // the values that something outside the segment refers to

  /// For each node, the digest of the nodes up to it. The outputs are not part of it.
  std::vector<Digest> digests;
  /// How many of the nodes reach to the last of a backward pass; 0 if this is no training step.
  size_t backward_end = 0;
  /// The same, to the last that trains.
  size_t training_end = 0;
  /// Those of its collectives.
  ops::ProcessGroups groups;

  /// The writes to tensors that had a value before the segment, if it has checks. They are in
  /// `digests`.
  std::vector<graph::Write> checked_writes;

  /// All of them, in order.
  std::vector<graph::Write> writes() const;
  /// By a node at or after that position.
  bool updates_parameters(size_t from = 0) const;
  Array* at(uint32_t slot) const {
    return (graph::is_input(slot) ? inputs : values)[slot & ~graph::kInput];
  }
  /// Whether it is a training step that may run as a program with other outputs, or in parts. With
  /// collectives it may not, since all ranks must launch the same.
  bool is_adaptable_step() const { return backward_end > 0 && !is_joint(); }
  /// Whether several ranks must launch it together.
  bool is_joint() const { return !groups.empty(); }
  bool is_lone_collective() const { return is_joint() && nodes.size() == 1; }
  /// What its programs are kept under: its digest, which names no device, and its groups.
  Digest key() const;
  /// What segments share that have the same collectives, and differ only in other sizes.
  Digest joint_family() const;

  /// The same as `digests`, less all that may follow from sizes.
  const std::vector<Digest>& shapeless_hashes() const;
  /// References to the values at `indices`.
  std::vector<ArrayRef> hold(const std::vector<uint32_t>& indices) const;
  /// The nodes to unpin once the segment is running. Until then they stay alive.
  std::vector<Node*> pinned() const;

  /// Whether nothing but this segment refers to it.
  static bool is_private(const Array& array) { return array.references == array.uses; }

 private:
  void add_checked_writes();

  mutable std::vector<Digest> shapeless_hashes_;  // only a miss needs them
};

/// The pending nodes that `arrays` need, in order.
std::vector<Node*> ancestors(std::span<const ArrayRef> arrays);

/// Copies out all that its program depends on. The graph has the segment's slots, and returns those
/// in `outputs`.
graph::Graph to_graph(const Segment& segment, std::vector<graph::Slot> outputs);

}  // namespace torch_tpu::trace
