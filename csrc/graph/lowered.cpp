#include "graph/lowered.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "graph/recipe.h"
#include "graph/write_guards.h"

namespace torch_tpu::graph {
namespace {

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
    // Which tensors are alive may differ between ranks, and their programs must not.
    if (attributes[i].empty() && !cut.peers && Cut::private_to_cut(*cut.inputs[i]) &&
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
  std::vector<uint32_t> scalars(cut.scalars.size());
  std::iota(scalars.begin(), scalars.end(), 0);
  WriteGuards guards(cut, translation, inputs);
  values = Recipe(cut).lower(translation, inputs, scalars, [&](size_t node, hlo::Values& so_far) {
    guards.after_node(node, so_far);
    ends_.push_back(builder.value_count());
  });
  step_faults = static_cast<int32_t>(guards.step_checks());
  for (uint32_t index : outputs) results.push_back(values[index]);
  if (!translation.faults().empty()) {
    builder.set_location("");
    results.push_back(translation.flag());
  }
}

size_t Lowered::node_of(hlo::Value value) const {
  return std::ranges::upper_bound(ends_, value.id()) - ends_.begin();
}

}  // namespace torch_tpu::graph
