// What the passes that order a program's work have in common.
#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>

#include "graph/graph.h"

namespace torch_tpu::graph {

/// Appends a node whose results equal `tied`, and none of which is ready until all of those are.
void add_barrier(Graph& graph, std::string name, std::vector<Slot> tied, const Node& next);

/// The slots that values have behind their barriers.
struct Names : std::unordered_map<Slot, Slot> {
  Slot of(Slot slot) const { return contains(slot) ? at(slot) : slot; }
  std::vector<Slot> of(std::vector<Slot> slots) const {
    for (Slot& slot : slots) slot = of(slot);
    return slots;
  }
};

/// What a value is to a step whose weights are sharded.
enum class Role : uint8_t {
  Given,       // it follows from the inputs, with no collective
  Weight,      // a gather of such a value, and what is made of that alone
  Activation,  // what is computed with those
  Shard,       // a scattered gradient, and what is made of it with no activation
};

/// By slot, for the results.
std::vector<Role> roles_of(const Graph& graph);

/// Where each result is made and used. Places are among the nodes.
struct Flow {
  explicit Flow(const Graph& whole);

  /// The latest activation that is made in [from, place), and is still needed at `until`.
  std::optional<Slot> activation(size_t from, size_t place, size_t until) const;

  const Graph& graph;
  std::vector<Role> roles;
  std::vector<size_t> maker, last_use;  // by slot
  /// A failed check gives these other values, so they keep their names and places.
  std::unordered_set<Slot> guarded;
};

}  // namespace torch_tpu::graph
