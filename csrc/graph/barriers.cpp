#include "graph/barriers.h"

#include <algorithm>

#include "hlo/placement.h"
#include "ops/translation.h"

namespace torch_tpu::graph {

void add_barrier(Graph& graph, std::string name, std::vector<Slot> tied, const Node& next) {
  auto operation = std::make_shared<ops::Operation>();
  operation->name = std::move(name);
  operation->lower = [count = tied.size()](ops::Op& op) {
    // A mask passes by, since attention may never need it made, and so does what takes no room.
    const auto is_tied = [](hlo::Value x) {
      return x.dtype() != hlo::DType::Bool && !is_on_host(x);
    };
    hlo::Values values;
    while (values.size() < count) values.push_back(op.tensor(values.size()));
    hlo::Values held;
    std::ranges::copy_if(values, std::back_inserter(held), is_tied);
    if (held.empty()) return values;
    held = hlo::optimization_barrier(held);
    auto next = held.begin();
    for (hlo::Value& value : values) value = is_tied(value) ? *next++ : value;
    return values;
  };
  Node node{.operation = operation,
            .position = next.position,
            .backward = next.backward,
            .forwards = true};
  for (Slot slot : tied) {
    operation->operands.push_back(graph.type(slot));
    node.results.push_back(graph.types.size());
    graph.types.push_back(operation->operands.back());
  }
  operation->results = operation->operands;
  node.operands = std::move(tied);
  graph.nodes.push_back(std::move(node));
}

std::vector<Role> roles_of(const Graph& graph) {
  std::vector<Role> roles(graph.types.size(), Role::Given);
  std::vector<bool> fresh(graph.types.size());  // as the zeros are that a weight is copied into
  for (const Node& node : graph.nodes) {
    const auto role_of = [&](Slot slot) { return is_input(slot) ? Role::Given : roles[slot]; };
    const auto has = [&](Role role) {
      return std::ranges::any_of(node.operands, [&](Slot slot) {
        return role_of(slot) == role && (is_input(slot) || !fresh[slot]);
      });
    };
    Role role = Role::Given;
    if (has(Role::Activation) || (has(Role::Weight) && has(Role::Given))) {
      role = Role::Activation;
    } else if (has(Role::Shard)) {
      role = Role::Shard;
    } else if (has(Role::Weight) || node.operation->gathers) {
      role = Role::Weight;
    }
    // FSDP's buffers are flat, unlike the activations that sequence parallelism scatters.
    if (node.operation->scatters && node.backward && graph.type(node.results[0]).rank() == 1)
      role = Role::Shard;
    for (size_t i = 0; i < node.results.size(); ++i) {
      roles[node.results[i]] = node.forwards ? role_of(node.operands[i]) : role;
      fresh[node.results[i]] = node.operands.empty();
    }
  }
  return roles;
}

Flow::Flow(const Graph& whole)
    : graph(whole), roles(roles_of(whole)), maker(roles.size()), last_use(roles.size()) {
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (Slot operand : graph.nodes[i].operands) {
      if (!is_input(operand)) last_use[operand] = i;
    }
    for (Slot result : graph.nodes[i].results) maker[result] = i;
  }
  for (const Write& write : graph.checked_writes) guarded.insert({write.value, write.before});
}

std::optional<Slot> Flow::activation(size_t from, size_t place, size_t until) const {
  for (size_t i = place; i-- > from;) {
    if (graph.nodes[i].operation->offloads) continue;
    for (Slot slot : graph.nodes[i].results) {
      const hlo::Type& type = graph.types[slot];
      if (roles[slot] == Role::Activation && type.rank() > 1 && is_float(type.dtype) &&
          last_use[slot] >= until) {
        return slot;
      }
    }
  }
  return std::nullopt;
}

}  // namespace torch_tpu::graph
