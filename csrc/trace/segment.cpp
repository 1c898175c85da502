#include "trace/segment.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "trace/storage.h"

namespace torch_tpu::trace {

Segment::Segment(std::vector<Node*> selected) : nodes(std::move(selected)) {
  const uint64_t walk = new_walk();
  const auto enter = [&](Array& array, size_t slot) {
    array.walk = walk;
    array.slot = slot;
    array.uses = 0;
  };
  digests.reserve(nodes.size());
  values.reserve(nodes.size());
  Digest digest;
  std::unordered_map<uint64_t, uint32_t> shared_slots;
  for (const Node* node : nodes) {
    digest.add(node->operation->digest);
    if (node->recomputed) digest.add(~uint64_t{0});
    for (Array* operand : node->operands) {
      if (operand->walk != walk) {
        enter(*operand, inputs.size() | graph::kInput);
        inputs.push_back(operand);
      }
      ++operand->uses;
      digest.add(operand->slot);
    }
    for (const Scalar& scalar : node->scalars) {
      const auto next = static_cast<uint32_t>(scalars.size());
      const uint32_t slot =
          scalar.shared == 0 ? next : shared_slots.try_emplace(scalar.shared, next).first->second;
      scalar_slots.push_back(slot != next && scalars[slot] == scalar.value ? slot : next);
      if (scalar_slots.back() == next) scalars.push_back(scalar.value);
      digest.add(scalar_slots.back());
    }
    for (Array* result : node->results) {
      if (result != nullptr) enter(*result, values.size());
      values.push_back(result);
    }
    if (const auto& peers = node->operation->peers) {
      const auto known = std::ranges::find(groups, peers);
      digest.add(known - groups.begin());
      if (known == groups.end()) groups.push_back(peers);
    }
    digests.push_back(digest);
    if (node->backward) backward_end = digests.size();
    if (node->trains()) training_end = digests.size();
  }
  for (uint32_t i = 0; i < values.size(); ++i) {
    if (values[i] != nullptr && !is_private(*values[i])) outputs.push_back(i);
  }
  add_checked_writes();
}

Digest Segment::key() const {
  Digest key = digests.back();
  for (const auto& group : groups) key.add(group->key);
  return key;
}

Digest Segment::joint_family() const {
  Digest family = shapeless_hashes().back();
  for (const Node* node : nodes) {
    if (const auto& peers = node->operation->peers)
      family.add(node->operation->digest).add(peers->key);
  }
  return family;
}

std::vector<graph::Write> Segment::writes() const {
  std::vector<graph::Write> found;
  std::unordered_map<uint64_t, uint32_t> slots;  // by version
  for (const Node* node : nodes) {
    for (const Array* operand : node->operands) {
      if (operand->version != 0) slots.try_emplace(operand->version, operand->slot);
    }
    for (const Array* result : node->results) {
      if (result == nullptr) continue;
      const auto before = result->replaces == 0 ? slots.end() : slots.find(result->replaces);
      if (before != slots.end()) found.push_back({result->slot, before->second});
      if (result->version != 0) slots.try_emplace(result->version, result->slot);
    }
  }
  return found;
}

bool Segment::updates_parameters(size_t from) const {
  return std::ranges::any_of(outputs, [&](uint32_t index) {
    const Storage* storage = values[index]->written_to;
    return storage != nullptr && storage->is_parameter && values[index]->producer->position >= from;
  });
}

// Each digest stays that of a segment which would end at its node.
void Segment::add_checked_writes() {
  const auto first_check =
      std::ranges::find_if(nodes, [](const Node* node) { return node->operation->has_checks; });
  if (first_check == nodes.end()) return;
  std::vector<bool> long_lived(values.size());
  for (const graph::Write& write : writes()) {
    long_lived[write.value] = graph::is_input(write.before) || long_lived[write.before];
    if (long_lived[write.value] && *values[write.value]->type == *at(write.before)->type)
      checked_writes.push_back(write);
  }
  Digest digest;
  auto next = checked_writes.begin();
  for (uint32_t i = 0; i < nodes.size() && !checked_writes.empty(); ++i) {
    digest.add((nodes[i]->taped ? 1U : 0U) | (nodes[i]->backward ? 2U : 0U));
    for (; next != checked_writes.end() && values[next->value]->producer == nodes[i]; ++next)
      digest.add(next->value).add(next->before);
    if (next != checked_writes.begin() && nodes.begin() + i >= first_check) digests[i].add(digest);
  }
}

const std::vector<Digest>& Segment::shapeless_hashes() const {
  if (!shapeless_hashes_.empty()) return shapeless_hashes_;
  Digest hash;
  for (const Node* node : nodes) {
    hash.add(node->operation->shapeless_hash);
    for (const Array* operand : node->operands) hash.add(operand->slot);
    shapeless_hashes_.push_back(hash);
  }
  return shapeless_hashes_;
}

std::vector<ArrayRef> Segment::hold(const std::vector<uint32_t>& indices) const {
  std::vector<ArrayRef> arrays;
  arrays.reserve(indices.size());
  for (uint32_t index : indices) arrays.emplace_back(values[index]);
  return arrays;
}

std::vector<Node*> Segment::pinned() const {
  std::vector<Node*> found;
  std::ranges::copy_if(nodes, std::back_inserter(found), &Node::pinned);
  return found;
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

}  // namespace torch_tpu::trace
