// Keeps apart the parts of a backward pass that repeat its forward pass, as activation
// checkpointing does.
//
// XLA would merge such a part with the original, or schedule it early, and either way keep the
// activations. One barrier over its sources and the gradients so far prevents both.
#include <algorithm>
#include <set>
#include <utility>

#include "graph/barriers.h"
#include "graph/pipeline.h"

namespace torch_tpu::graph {
namespace {

struct Recomputation {
  size_t begin, end;  // among the nodes
  /// What it reads of the values from before the backward pass.
  std::vector<Slot> sources;
  /// What the backward pass has computed before it, and will still use.
  std::vector<Slot> gradients;
};

std::vector<Recomputation> recomputations(const Graph& graph) {
  const std::vector<Node>& nodes = graph.nodes;
  std::vector<bool> of_backward(graph.types.size());
  const auto from_backward = [&](Slot slot) { return !is_input(slot) && of_backward[slot]; };
  std::vector<size_t> last_use(graph.types.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!nodes[i].backward) continue;
    for (Slot operand : nodes[i].operands) {
      if (from_backward(operand)) last_use[operand] = i;
    }
    for (Slot result : nodes[i].results) of_backward[result] = true;
  }

  const std::vector<Role> roles = roles_of(graph);
  std::vector<Recomputation> found;
  std::vector<Slot> gradients;
  for (size_t i = 0; i < nodes.size();) {
    if (!nodes[i].recomputed) {
      std::ranges::copy_if(nodes[i++].results, std::back_inserter(gradients), from_backward);
      continue;
    }
    const size_t begin = i;
    std::set<Slot> sources;
    for (; i < nodes.size() && nodes[i].recomputed; ++i) {
      for (Slot operand : nodes[i].operands) {
        if (!from_backward(operand)) sources.insert(operand);
      }
    }
    // A pass that is taped to its end is there for a second derivative, and repeats nothing.
    if (i == nodes.size() || !nodes[i].backward || sources.empty()) continue;
    // What is on its way between chips must be free to travel under the recomputation.
    std::erase_if(gradients, [&](Slot slot) {
      return last_use[slot] < begin || roles[slot] == Role::Weight || roles[slot] == Role::Shard;
    });
    found.push_back({begin, i, {sources.begin(), sources.end()}, gradients});
  }
  return found;
}

Graph checkpoint_barriers(Graph graph) {
  if (std::ranges::none_of(graph.nodes, &Node::recomputed)) return graph;
  const std::vector<Recomputation> repeats = recomputations(graph);
  if (repeats.empty()) return graph;
  std::vector<Node> nodes = std::exchange(graph.nodes, {});

  // A gradient has its new name from its barrier on, and a source only within its recomputation.
  Names gradients, sources;
  auto repeat = repeats.begin();
  auto write = graph.checked_writes.begin();
  for (size_t i = 0; i < nodes.size(); ++i) {
    Node& node = nodes[i];
    if (repeat != repeats.end() && i == repeat->end) {
      sources.clear();
      ++repeat;
    } else if (repeat != repeats.end() && i == repeat->begin) {
      std::vector<Slot> tied = repeat->sources;
      for (Slot slot : repeat->gradients) tied.push_back(gradients.of(slot));
      add_barrier(graph, "torch.utils.checkpoint", std::move(tied), node);
      auto next = graph.nodes.back().results.begin();
      for (Slot slot : repeat->sources) sources[slot] = *next++;
      for (Slot slot : repeat->gradients) gradients[slot] = *next++;
    }
    for (Slot& operand : node.operands) {
      operand = (sources.contains(operand) ? sources : gradients).of(operand);
    }
    for (Slot slot : node.results) {
      if (write == graph.checked_writes.end() || write->value != slot) continue;
      write->before = gradients.of(write->before);
      ++write;
    }
    graph.nodes.push_back(std::move(node));
  }
  graph.outputs = gradients.of(std::move(graph.outputs));
  return graph;
}
PASS(100, checkpoint_barriers);

}  // namespace
}  // namespace torch_tpu::graph
