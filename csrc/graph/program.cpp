#include "graph/program.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "graph/recomputation.h"
#include "hlo/ops.h"
#include "ops/translation.h"

namespace torch_tpu::graph {
namespace {

constexpr size_t kMostVariants = 8;

// The attribute that donates each input, or nothing. An input whose storage was written is paired
// with that storage's new value. XLA may place the other outputs in inputs that are no longer used.
std::vector<std::string> donations(const Cut& cut) {
  std::unordered_map<uint64_t, size_t> by_storage;
  for (size_t i = 0; i < cut.outputs.size(); ++i) {
    const Array& output = *cut.values[cut.outputs[i]];
    if (output.holders > 0) by_storage[output.storage] = i;
  }
  std::vector<std::string> attributes(cut.inputs.size());
  std::vector<bool> paired(cut.outputs.size());
  for (size_t i = 0; i < cut.inputs.size(); ++i) {
    const Array& input = *cut.inputs[i];
    const auto found = by_storage.find(input.storage);
    if (!input.superseded || found == by_storage.end() || paired[found->second] ||
        *cut.values[cut.outputs[found->second]]->type != *input.type) {
      continue;
    }
    paired[found->second] = true;
    attributes[i] = str("tf.aliasing_output = ", found->second, " : i32");
  }

  std::unordered_map<std::string, int> unpaired;
  for (size_t i = 0; i < cut.outputs.size(); ++i) {
    if (!paired[i]) ++unpaired[str(*cut.values[cut.outputs[i]]->type)];
  }
  for (size_t i = 0; i < cut.inputs.size(); ++i) {
    const Array& input = *cut.inputs[i];
    if (attributes[i].empty() && Cut::private_to_cut(input) && unpaired[str(*input.type)]-- > 0) {
      attributes[i] = "jax.buffer_donor = true";
    }
  }
  return attributes;
}

std::string describe(const Cut& cut) {
  const auto bytes = [](const Node* node) { return node->operation->results[0].bytes(); };
  const ops::Operation& largest = *(*std::ranges::max_element(cut.nodes, {}, bytes))->operation;
  return str("a program of ", cut.nodes.size(), " op(s), whose largest result is ", largest.name,
             " of shape ", largest.results[0].dims, ',');
}

hlo::Values lower(const ops::Operation& operation, ops::Translation& translation,
                  const hlo::Values& operands, std::span<const uint32_t> scalars) {
  hlo::Values results = ops::Op(operation, translation, operands, scalars).lower();
  std::erase_if(results, [](hlo::Value result) { return !result; });
  return results;
}

// The value of each of the cut's results.
hlo::Values lower(const Cut& cut, ops::Translation& translation, const hlo::Values& inputs) {
  hlo::Values values;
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
  }
  return values;
}

bool can_serve(const Program& program, const Cut& cut) {
  int64_t unwanted_bytes = 0;
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    if (!std::ranges::binary_search(cut.outputs, program.outputs[i])) {
      unwanted_bytes += program.output_bytes[i];
    }
  }
  // It was compiled while hooks kept the activations, say.
  if (unwanted_bytes > program.spare_bytes) return false;
  return std::ranges::all_of(cut.outputs, [&](uint32_t index) {
    const Array& output = *cut.values[index];
    return std::ranges::binary_search(program.outputs, index) ||
           (!*program.regretted && output.references == output.holders + output.uses);
  });
}

}  // namespace

Program::Program(const Cut& cut, const ops::Target& target)
    : name(std::make_shared<std::string>(describe(cut))), outputs(cut.outputs) {
  ops::Translation translation(target);
  hlo::Builder& builder = translation.builder();
  const std::vector<std::string> attributes = donations(cut);
  hlo::Values inputs;
  for (size_t i = 0; i < cut.inputs.size(); ++i) {
    inputs.push_back(builder.parameter(*cut.inputs[i]->type, attributes[i]));
    if (!attributes[i].empty()) donated.push_back(static_cast<int64_t>(i));
  }

  const hlo::Values values = lower(cut, translation, inputs);
  for (hlo::Value input : inputs) spare_bytes += input.type().bytes();
  for (hlo::Value value : values) spare_bytes += value.type().bytes() / 16;

  hlo::Values results;
  for (uint32_t index : outputs) {
    results.push_back(values[index]);
    output_bytes.push_back(values[index].type().bytes());
  }
  if (!translation.faults().empty()) {
    builder.set_location("");
    results.push_back(translation.flag());
    faults = std::make_shared<std::vector<Error>>(translation.faults());
  }
  packing = translation.packing();
  argument_count = inputs.size() + (packing.uses().empty() ? 0 : 1);
  text = builder.text(results);
}

std::shared_ptr<Program> ProgramCache::find(const Cut& cut) {
  const auto* variants = programs_.find(cut.digests.back());
  if (variants == nullptr) return nullptr;
  for (const auto& program : *variants) {
    if (program->outputs == cut.outputs) return program;
  }
  for (const auto& program : *variants) {
    if (cut.backward_end > 0 && can_serve(*program, cut)) return program;
  }
  return nullptr;
}

void ProgramCache::insert(const Digest& digest, std::shared_ptr<Program> program) {
  auto* variants = programs_.find(digest);
  if (variants == nullptr) variants = &programs_.insert(digest, {});
  if (variants->size() == kMostVariants) variants->pop_back();
  variants->insert(variants->begin(), std::move(program));
}

std::string text_of(const ops::Operation& operation, const ops::Target& target) {
  ops::Translation translation(target);
  hlo::Values operands;
  for (const hlo::Type& type : operation.operands) {
    operands.push_back(translation.builder().parameter(type));
  }
  std::vector<uint32_t> scalars(operation.scalar_count);
  std::iota(scalars.begin(), scalars.end(), 0);
  const hlo::Values results = lower(operation, translation, operands, scalars);
  return translation.builder().text(results);
}

}  // namespace torch_tpu::graph
