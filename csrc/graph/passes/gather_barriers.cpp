// Keeps at most two layers' weights gathered at once.
//
// A gather needs only its shard, so XLA could start all at the program's beginning, or merge the
// backward pass's with the forward pass's. Each is therefore tied to the activation that enters the
// layer before its own, under which it is then free to run.
#include <algorithm>
#include <map>

#include "graph/barriers.h"
#include "graph/pipeline.h"

namespace torch_tpu::graph {
namespace {

constexpr size_t kNone = SIZE_MAX;

// The place of each gather of weights, and of the first activation that is made with them.
std::map<size_t, size_t> gathers_of(const Flow& flow) {
  const Graph& graph = flow.graph;
  std::map<size_t, size_t> gathers;
  std::vector<size_t> gather_of(graph.types.size(), kNone);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    const Role role = flow.roles[node.results[0]];
    size_t gather = kNone;
    if (node.operation->gathers && role == Role::Weight) gathers[gather = i] = kNone;
    for (Slot operand : node.operands) {
      if (is_input(operand) || gather_of[operand] == kNone) continue;
      if (role == Role::Weight) gather = std::min(gather, gather_of[operand]);
      size_t& first_use = gathers[gather_of[operand]];
      if (role == Role::Activation) first_use = std::min(first_use, i);
    }
    for (Slot result : node.results) {
      if (!node.forwards) gather_of[result] = gather;
    }
  }
  return gathers;
}

struct Tie {
  size_t gather;
  Slot activation;
  std::vector<size_t> hoisted;  // what makes the gather's operand, and must come before the barrier
};

// In order. Nothing if one is part of more than this gather's preparation.
std::optional<std::vector<size_t>> preparation(const Flow& flow, size_t place, size_t gather) {
  const Graph& graph = flow.graph;
  std::set<size_t> found;
  for (std::vector<size_t> open{gather}; !open.empty();) {
    const Node& node = graph.nodes[open.back()];
    open.pop_back();
    for (Slot operand : node.operands) {
      if (is_input(operand) || flow.maker[operand] < place) continue;
      const ops::Operation& operation = *graph.nodes[flow.maker[operand]].operation;
      if (operation.has_checks || operation.peers || flow.guarded.contains(operand))
        return std::nullopt;
      if (found.insert(flow.maker[operand]).second) open.push_back(flow.maker[operand]);
    }
  }
  return std::vector(found.begin(), found.end());
}

// By the place of their barriers. A gather that was called before the last one's first use is a
// prefetch, and is where it should be. Any other belongs where the last one was called.
std::multimap<size_t, Tie> ties_of(const Graph& graph) {
  const Flow flow(graph);
  std::multimap<size_t, Tie> ties;
  std::optional<std::pair<size_t, size_t>> last;
  std::optional<Slot> activation;
  size_t searched = 0;
  for (const auto& [gather, first_use] : gathers_of(flow)) {
    if (first_use == kNone) continue;
    const auto before = std::exchange(last, {{gather, first_use}});
    if (!before) continue;
    const size_t place = gather < before->second ? gather : before->first;
    if (const auto later = flow.activation(std::exchange(searched, place), place, place))
      activation = later;
    const auto hoisted = preparation(flow, place, gather);
    if (activation && hoisted && !flow.guarded.contains(*activation))
      ties.emplace(place, Tie{gather, *activation, *hoisted});
  }
  return ties;
}

Graph gather_barriers(Graph graph) {
  if (graph.mesh.replicas.empty()) return graph;
  const std::multimap<size_t, Tie> ties = ties_of(graph);
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  std::vector<bool> placed(nodes.size());
  Names names;
  const auto append = [&](size_t i) {
    if (placed[i]) return;
    placed[i] = true;
    nodes[i].operands = names.of(std::move(nodes[i].operands));
    graph.nodes.push_back(nodes[i]);
  };
  auto tie = ties.begin();
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (; tie != ties.end() && tie->first == i; ++tie) {
      const auto& [gather, activation, hoisted] = tie->second;
      std::ranges::for_each(hoisted, append);
      Slot& shard = nodes[gather].operands[0];
      add_barrier(graph, "the start of a gather", {shard, names.of(activation)}, nodes[i]);
      shard = graph.nodes.back().results[0];
      names[activation] = graph.nodes.back().results[1];
    }
    append(i);
  }
  return graph;
}
PASS(150, gather_barriers);

}  // namespace
}  // namespace torch_tpu::graph
