// Joins an op to the next where a view lies between them only to keep PyTorch's strides.
//
// A result whose strides are permuted is stored in its storage's order, and read back in its own.
// Chains of views need no folding, since their strides have done that before a node is recorded.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "graph/pipeline.h"

namespace torch_tpu::graph {
namespace {

bool writes_whole_view(const Node& node) {
  return node.operation->name == "aten::copy_" && node.operands.size() == 1 && node.scalars.empty();
}

// The arguments of both are their trace/view_plan.h.
bool reads_back(const ops::Operation& read, const ops::Operation& write) {
  const auto same = [](const ops::Argument& a, const ops::Argument& b) {
    return a.type == b.type && a.ints == b.ints;
  };
  return read.name == "aten::as_strided" && read.results == write.operands &&
         std::ranges::equal(read.arguments, write.arguments, same);
}

Graph fold_views(Graph graph) {
  std::unordered_set<Slot> guarded;  // a failed check gives these other values
  for (const Write& write : graph.checked_writes) guarded.insert(write.value);

  std::unordered_map<Slot, const Node*> writes;  // by their results
  std::unordered_map<Slot, Slot> folded;
  std::unordered_set<Slot> used = guarded;
  const auto use = [&](Slot& slot) {
    if (const auto found = folded.find(slot); found != folded.end()) slot = found->second;
    used.insert(slot);
  };
  for (Node& node : graph.nodes) {
    const Slot first = node.results[0];
    const auto write = node.operands.size() == 1 ? writes.find(node.operands[0]) : writes.end();
    if (write != writes.end() && !guarded.contains(first) &&
        reads_back(*node.operation, *write->second->operation)) {
      folded[first] = write->second->operands[0];
      continue;
    }
    std::ranges::for_each(node.operands, use);
    if (writes_whole_view(node) && !guarded.contains(first) && !guarded.contains(node.operands[0]))
      writes[first] = &node;
  }
  std::ranges::for_each(graph.outputs, use);
  for (Write& write : graph.checked_writes) use(write.before);
  std::erase_if(graph.nodes, [&](const Node& node) {
    const Slot first = node.results[0];
    return folded.contains(first) || (writes.contains(first) && !used.contains(first));
  });
  return graph;
}
// After the barriers, which it must not reach across.
PASS(200, fold_views);

}  // namespace
}  // namespace torch_tpu::graph
