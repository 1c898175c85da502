// What one program computes, as a plain value. It refers to no storage and to no recorded node, so
// it needs no lock. Nothing changes a graph that is shared: a pass works on its own.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "bounds/padding.h"
#include "ops/mesh.h"
#include "ops/operation.h"

namespace torch_tpu::graph {

/// Names a value. With kInput set, its other bits index the inputs, and otherwise it is a result.
using Slot = uint32_t;
inline constexpr Slot kInput = 1U << 31;
inline bool is_input(Slot slot) { return (slot & kInput) != 0; }

struct Input {
  hlo::Type type;
  std::shared_ptr<const bounds::Padding> padding;  // of its buffer; null if there is none
  /// The place among the outputs of the value that was written over it.
  std::optional<size_t> successor;
  bool is_last_use = false;
};

struct Node {
  std::shared_ptr<const ops::Operation> operation;
  std::vector<Slot> operands, results;
  std::vector<uint32_t> scalars;  // places among the graph's
  size_t position = 0;            // in its trace
  uint32_t site = 0;              // as in graph/sites.h

  bool taped = false;        // a gradient may be asked of it
  bool backward = false;     // part of a backward pass
  bool recomputed = false;   // there, with gradients enabled
  bool in_step = false;      // part of a training step; known only if the graph has checked writes
  bool forwards = false;     // each result equals the operand in its place
  bool starts_part = false;  // a new program should begin here
};

/// A result that was written over an earlier value.
struct Write {
  Slot value, before;
};

struct Graph {
  std::vector<Input> inputs;
  std::vector<Node> nodes;       // each after those whose results it uses
  std::vector<hlo::Type> types;  // of the results, by slot
  std::vector<Slot> outputs;
  uint32_t scalar_count = 0;
  /// The writes that a failed check must hold back, in the order of their nodes.
  std::vector<Write> checked_writes;
  ops::Mesh mesh;

  const hlo::Type& type(Slot slot) const {
    return is_input(slot) ? inputs[slot & ~kInput].type : types[slot];
  }
  /// The inputs and outputs that are in the host's memory.
  std::set<Slot> on_host() const;
  /// A line for each node, for people.
  std::string text() const;
};

/// An operation's arguments that are neither tensors nor scalars, for people.
std::string constants_of(const ops::Operation& operation);

}  // namespace torch_tpu::graph
