#include "graph/lowered.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "graph/recomputation.h"
#include "hlo/ops.h"

namespace torch_tpu::graph {
namespace {

hlo::Values lower(const ops::Operation& operation, ops::Translation& translation,
                  const hlo::Values& operands, std::span<const uint32_t> scalars) {
  hlo::Values results = ops::Op(operation, translation, operands, scalars).lower();
  std::erase_if(results, [](hlo::Value result) { return !result; });
  return results;
}

std::vector<std::string> exact_donations(const Cut& cut, std::span<const uint32_t> outputs) {
  std::vector<hlo::Type> input_types;
  for (const Array* input : cut.inputs) input_types.push_back(*input->type);
  std::vector<const hlo::Type*> types;
  for (const Node* node : cut.nodes) {
    for (const hlo::Type& type : node->operation->results) types.push_back(&type);
  }
  std::vector<hlo::Type> output_types;
  for (uint32_t index : outputs) output_types.push_back(*types[index]);
  return donations(cut, outputs, input_types, output_types);
}

}  // namespace

// An input whose storage was written is paired with that storage's new value. XLA may place the
// other outputs in inputs that are no longer used.
std::vector<std::string> donations(const Cut& cut, std::span<const uint32_t> outputs,
                                   const std::vector<hlo::Type>& input_types,
                                   const std::vector<hlo::Type>& output_types) {
  std::unordered_map<uint64_t, size_t> by_storage;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Array* output = cut.values[outputs[i]];
    if (output != nullptr && output->holders > 0) by_storage[output->storage] = i;
  }
  std::vector<std::string> attributes(cut.inputs.size());
  std::vector<bool> paired(outputs.size());
  for (size_t i = 0; i < cut.inputs.size(); ++i) {
    const Array& input = *cut.inputs[i];
    const auto found = by_storage.find(input.storage);
    if (!input.superseded || found == by_storage.end() || paired[found->second] ||
        output_types[found->second] != input_types[i]) {
      continue;
    }
    paired[found->second] = true;
    attributes[i] = str("tf.aliasing_output = ", found->second, " : i32");
  }
  std::unordered_map<std::string, int> unpaired;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!paired[i]) ++unpaired[str(output_types[i])];
  }
  for (size_t i = 0; i < cut.inputs.size(); ++i) {
    if (attributes[i].empty() && Cut::private_to_cut(*cut.inputs[i]) &&
        unpaired[str(input_types[i])]-- > 0) {
      attributes[i] = "jax.buffer_donor = true";
    }
  }
  return attributes;
}

Lowered::Lowered(const Cut& cut, std::vector<uint32_t> returned, const ops::Target& target)
    : translation(target), outputs(std::move(returned)), donations(exact_donations(cut, outputs)) {
  hlo::Builder& builder = translation.builder();
  for (size_t i = 0; i < cut.inputs.size(); ++i) {
    inputs.push_back(builder.parameter(*cut.inputs[i]->type, donations[i]));
  }
  lower_nodes(cut);
  for (uint32_t index : outputs) results.push_back(values[index]);
  if (!translation.faults().empty()) {
    builder.set_location("");
    results.push_back(translation.flag());
  }
}

void Lowered::lower_nodes(const Cut& cut) {
  const auto value_at = [&](uint32_t slot) {
    return ((slot & Cut::kInput) != 0 ? inputs : values)[slot & ~Cut::kInput];
  };
  const std::vector<Recomputation> repeats = recomputations(cut);
  auto repeat = repeats.begin();
  std::unordered_map<uint32_t, hlo::Value> guarded;
  std::span<const uint32_t> scalars = cut.scalar_slots;
  for (size_t i = 0; i < cut.nodes.size(); ++i) {
    if (repeat != repeats.end() && i == repeat->end) {
      guarded.clear();
      ++repeat;
    } else if (repeat != repeats.end() && i == repeat->begin) {
      hlo::Values tied;
      for (uint32_t slot : repeat->sources) tied.push_back(value_at(slot));
      for (uint32_t slot : repeat->gradients) tied.push_back(values[slot]);
      translation.builder().set_location("torch.utils.checkpoint");
      tied = hlo::optimization_barrier(tied);
      auto next = tied.begin();
      for (uint32_t slot : repeat->sources) guarded[slot] = *next++;
      for (uint32_t slot : repeat->gradients) values[slot] = *next++;
    }
    const Node& node = *cut.nodes[i];
    hlo::Values operands;
    for (const Array* operand : node.operands) {
      const auto found = guarded.find(operand->slot);
      operands.push_back(found == guarded.end() ? value_at(operand->slot) : found->second);
    }
    const hlo::Values results =
        lower(*node.operation, translation, operands, scalars.first(node.scalars.size()));
    values.insert(values.end(), results.begin(), results.end());
    scalars = scalars.subspan(node.scalars.size());
    ends_.push_back(translation.builder().value_count());
  }
}

size_t Lowered::node_of(hlo::Value value) const {
  return std::ranges::upper_bound(ends_, value.id()) - ends_.begin();
}

hlo::Values lower_alone(const ops::Operation& operation, ops::Translation& translation) {
  hlo::Values operands;
  for (const hlo::Type& type : operation.operands) {
    operands.push_back(translation.builder().parameter(type));
  }
  std::vector<uint32_t> scalars(operation.scalar_count);
  std::iota(scalars.begin(), scalars.end(), 0);
  return lower(operation, translation, operands, scalars);
}

}  // namespace torch_tpu::graph
