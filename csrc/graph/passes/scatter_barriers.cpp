// Has a layer's weights get their gradients before the backward pass goes on.
//
// Only the optimizer needs those, so XLA could put them off, and keep the layer's activations until
// then. They are therefore tied to the gradient that leaves the layer. Their scatter stays free.
#include <algorithm>

#include "graph/barriers.h"
#include "graph/pipeline.h"

namespace torch_tpu::graph {
namespace {

// How the gradients get into the buffer that is scattered.
struct Packing {
  std::set<size_t> copies;  // the places of the nodes, which do nothing else
  std::vector<Slot> gradients;
};

bool only_moves(const Node& node) {
  const std::string& name = node.operation->name;
  return name == "aten::as_strided" || name == "aten::copy_" || name == "aten::cat";
}

Packing packing_of(const Flow& flow, const std::vector<int>& uses, const Node& scatter) {
  Packing packing;
  for (std::vector<Slot> open = scatter.operands; !open.empty();) {
    const Slot slot = open.back();
    open.pop_back();
    if (is_input(slot) || flow.guarded.contains(slot) || flow.roles[slot] != Role::Activation)
      continue;
    const Node& node = flow.graph.nodes[flow.maker[slot]];
    if (uses[slot] == 1 && only_moves(node)) {
      packing.copies.insert(flow.maker[slot]);
      open.insert(open.end(), node.operands.begin(), node.operands.end());
    } else if (std::ranges::find(packing.gradients, slot) == packing.gradients.end()) {
      packing.gradients.push_back(slot);
    }
  }
  return packing;
}

// By the places of the scatters. The last of each one's gradients is that of the activation.
std::map<size_t, Packing> packings_of(const Graph& graph) {
  const Flow flow(graph);
  std::vector<int> uses(graph.types.size());
  const auto count = [&](const std::vector<Slot>& slots) {
    for (Slot slot : slots) {
      if (!is_input(slot)) ++uses[slot];
    }
  };
  for (const Node& node : graph.nodes) count(node.operands);
  count(graph.outputs);

  std::map<size_t, Packing> packings;
  for (size_t i = 0, searched = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    if (!node.backward) searched = i;
    if (!node.operation->scatters || flow.roles[node.results[0]] != Role::Shard) continue;
    const std::optional<Slot> onward = flow.activation(std::exchange(searched, i), i, i + 1);
    Packing packing = packing_of(flow, uses, node);
    if (!onward || flow.guarded.contains(*onward) || packing.gradients.empty()) continue;
    std::erase(packing.gradients, *onward);
    packing.gradients.push_back(*onward);
    packings[i] = std::move(packing);
  }
  return packings;
}

Graph scatter_barriers(Graph graph) {
  if (graph.mesh.replicas.empty()) return graph;
  const std::map<size_t, Packing> packings = packings_of(graph);
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  std::vector<bool> is_put_off(nodes.size());
  for (const auto& [place, packing] : packings) {
    for (size_t copy : packing.copies) is_put_off[copy] = true;
  }
  Names names;
  const auto append = [&](size_t i) {
    nodes[i].operands = names.of(std::move(nodes[i].operands));
    graph.nodes.push_back(std::move(nodes[i]));
  };
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (const auto found = packings.find(i); found != packings.end()) {
      const auto& [copies, gradients] = found->second;
      add_barrier(graph, "the start of a scatter", names.of(gradients), nodes[i]);
      auto next = graph.nodes.back().results.begin();
      for (Slot slot : gradients) names[slot] = *next++;
      std::ranges::for_each(copies, append);
    }
    if (!is_put_off[i]) append(i);
  }
  return graph;
}
PASS(120, scatter_barriers);

}  // namespace
}  // namespace torch_tpu::graph
