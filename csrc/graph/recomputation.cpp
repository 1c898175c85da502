#include "graph/recomputation.h"

#include <algorithm>
#include <set>

namespace torch_tpu::graph {

std::vector<Recomputation> recomputations(const Cut& cut) {
  const std::vector<Node*>& nodes = cut.nodes;
  if (std::ranges::none_of(nodes, &Node::recomputed)) return {};
  const auto from_backward = [](const Array* array) {
    return array->pending() && array->producer->backward;
  };
  std::vector<size_t> last_use(cut.values.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const Array* operand : nodes[i]->operands) {
      if (nodes[i]->backward && from_backward(operand)) last_use[operand->slot] = i;
    }
  }

  std::vector<Recomputation> found;
  std::vector<uint32_t> gradients;
  for (size_t i = 0; i < nodes.size();) {
    if (!nodes[i]->recomputed) {
      for (const Array* result : nodes[i]->results) {
        if (result != nullptr && nodes[i]->backward) gradients.push_back(result->slot);
      }
      ++i;
      continue;
    }
    const size_t begin = i;
    std::set<uint32_t> sources;
    for (; i < nodes.size() && nodes[i]->recomputed; ++i) {
      for (const Array* operand : nodes[i]->operands) {
        if (!from_backward(operand)) sources.insert(operand->slot);
      }
    }
    // A pass that is taped to its end is there for a second derivative, and repeats nothing.
    if (i == nodes.size() || !nodes[i]->backward || sources.empty()) continue;
    std::erase_if(gradients, [&](uint32_t slot) { return last_use[slot] < begin; });
    found.push_back({begin, i, {sources.begin(), sources.end()}, gradients});
  }
  return found;
}

}  // namespace torch_tpu::graph
