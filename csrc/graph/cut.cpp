#include "graph/cut.h"

#include <algorithm>
#include <unordered_set>

namespace torch_tpu::graph {

Cut::Cut(std::vector<Node*> selected) : nodes(std::move(selected)) {
  const uint64_t walk = new_walk();
  const auto enter = [&](Array& array, size_t slot) {
    array.walk = walk;
    array.slot = slot;
    array.uses = 0;
  };
  digests.reserve(nodes.size());
  values.reserve(nodes.size());
  Digest digest;
  uint64_t last_shared = 0;
  uint32_t last_shared_slot = 0;
  for (const Node* node : nodes) {
    digest.add(node->operation->digest);
    if (node->recomputed) digest.add(~uint64_t{0});
    for (Array* operand : node->operands) {
      if (operand->walk != walk) {
        enter(*operand, inputs.size() | kInput);
        inputs.push_back(operand);
      }
      ++operand->uses;
      digest.add(operand->slot);
    }
    for (const Scalar& scalar : node->scalars) {
      const bool again = scalar.shared != 0 && scalar.shared == last_shared;
      scalar_slots.push_back(again ? last_shared_slot : scalars.size());
      if (!again) scalars.push_back(scalar.value);
      if (scalar.shared != 0) {
        last_shared = scalar.shared;
        last_shared_slot = scalar_slots.back();
      }
      digest.add(scalar_slots.back());
    }
    for (Array* result : node->results) {
      if (result != nullptr) enter(*result, values.size());
      values.push_back(result);
    }
    digests.push_back(digest);
    if (node->operation->peers) peers = node->operation->peers;
    if (node->backward) backward_end = digests.size();
  }
  for (uint32_t i = 0; i < values.size(); ++i) {
    if (values[i] != nullptr && !private_to_cut(*values[i])) outputs.push_back(i);
  }
}

std::vector<Digest> Cut::forms() const {
  std::vector<Digest> forms;
  forms.reserve(nodes.size());
  Digest form;
  for (const Node* node : nodes) {
    form.add(node->operation->form);
    for (const Array* operand : node->operands) form.add(operand->slot);
    forms.push_back(form);
  }
  return forms;
}

std::vector<ArrayRef> Cut::take(const std::vector<uint32_t>& indices) const {
  std::vector<ArrayRef> arrays;
  arrays.reserve(indices.size());
  for (uint32_t index : indices) arrays.emplace_back(values[index]);
  // Unpinning may release nodes, but none that is still pinned.
  std::vector<Node*> pinned;
  std::ranges::copy_if(nodes, std::back_inserter(pinned), &Node::pinned);
  for (Node* node : pinned) node->unpin();
  return arrays;
}

std::vector<Node*> ancestors(std::span<const ArrayRef> arrays) {
  std::vector<Node*> nodes;
  std::unordered_set<Node*> seen;
  const auto visit = [&](const Array* array) {
    if (array->pending() && seen.insert(array->producer).second) nodes.push_back(array->producer);
  };
  for (const ArrayRef& array : arrays) visit(array.get());
  for (size_t i = 0; i < nodes.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows
    std::ranges::for_each(nodes[i]->operands, visit);
  }
  std::ranges::sort(nodes, {}, &Node::position);
  return nodes;
}

}  // namespace torch_tpu::graph
