#include "graph/lowering.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "graph/sites.h"
#include "graph/write_guards.h"
#include "hlo/placement.h"
#include "ops/flat_buffers.h"
#include "ops/pipelined_sums.h"

namespace torch_tpu::graph {
namespace {

std::vector<std::string> exact_donations(const Graph& graph) {
  std::vector<hlo::Type> input_types;
  for (const Input& input : graph.inputs) input_types.push_back(input.type);
  std::vector<hlo::Type> output_types;
  for (Slot output : graph.outputs) output_types.push_back(graph.type(output));
  return donations(graph, input_types, output_types);
}

void lower_node(const Node& node, ops::Translation& translation, std::span<const uint32_t> scalars,
                Values& values) {
  hlo::Values operands;
  for (Slot slot : node.operands) operands.push_back(values[slot]);
  std::vector<uint32_t> own;
  for (uint32_t place : node.scalars) own.push_back(scalars[place]);
  if (node.site != 0 && sites.in_programs)
    translation.scope = sites.label(node.site) + (node.backward ? "backward | " : "");
  auto slot = node.results.begin();
  for (hlo::Value result : ops::Op(*node.operation, translation, operands, own).lower()) {
    if (result) values[*slot++] = result;
  }
}

}  // namespace

hlo::Values lower_inline(const Graph& graph, ops::Translation& translation, hlo::Values inputs,
                         std::span<const uint32_t> scalars) {
  Values values{std::move(inputs), hlo::Values(graph.types.size())};
  for (const Node& node : graph.nodes) lower_node(node, translation, scalars, values);
  hlo::Values outputs;
  for (Slot output : graph.outputs) outputs.push_back(values[output]);
  return outputs;
}

// An input that was written over is paired with its successor. XLA may place the other outputs in
// inputs that are no longer used.
std::vector<std::string> donations(const Graph& graph, const std::vector<hlo::Type>& input_types,
                                   const std::vector<hlo::Type>& output_types) {
  std::vector<std::string> attributes(graph.inputs.size());
  const std::set<Slot> on_host = graph.on_host();
  std::vector<bool> paired;
  for (Slot output : graph.outputs) paired.push_back(on_host.contains(output));
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    const std::optional<size_t>& output = graph.inputs[i].successor;
    if (!output || paired[*output] || output_types[*output] != input_types[i]) continue;
    paired[*output] = true;
    attributes[i] = str("tf.aliasing_output = ", *output, " : i32");
  }
  std::unordered_map<std::string, int> unpaired;
  for (size_t i = 0; i < paired.size(); ++i) {
    if (!paired[i]) ++unpaired[str(output_types[i])];
  }
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    if (on_host.contains(kInput | i)) continue;
    if (attributes[i].empty() && graph.inputs[i].is_last_use && unpaired[str(input_types[i])]-- > 0)
      attributes[i] = "jax.buffer_donor = true";
  }
  return attributes;
}

Lowered::Lowered(const Graph& graph, const ops::Target& target,
                 std::span<const std::optional<ops::Number>> known_scalars,
                 std::function<std::string(const std::string&)> kernel_obstacle)
    : translation(target), donations(exact_donations(graph)) {
  translation.mesh = graph.mesh;
  translation.known_scalars = known_scalars;
  translation.kernel_obstacle = std::move(kernel_obstacle);
  hlo::Builder& builder = translation.builder();
  const std::set<Slot> on_host = target.has_host_memory ? graph.on_host() : std::set<Slot>();
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    const std::string_view attributes = on_host.contains(kInput | i) ? hlo::kOnHost : donations[i];
    inputs.push_back(builder.parameter(graph.inputs[i].type, std::string(attributes)));
  }
  std::vector<uint32_t> scalars(graph.scalar_count);
  std::iota(scalars.begin(), scalars.end(), 0);
  Values values{inputs, hlo::Values(graph.types.size())};
  WriteGuards guards(graph, translation, values);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const size_t checks = translation.checks().size();
    lower_node(graph.nodes[i], translation, scalars, values);
    guards.before_sharing_checks(i);
    translation.share_checks(checks);
    guards.after_node(i);
    ends_.emplace_back(builder.value_count(), graph.nodes[i].position);
  }
  step_faults = static_cast<int32_t>(guards.step_checks());
  for (Slot output : graph.outputs) results.push_back(values[output]);
  if (!translation.faults().empty()) {
    builder.set_location("");
    results.push_back(translation.flag());
  }
  if (graph.mesh.replicas.empty()) return;
  results = without_flat_buffers(translation, std::move(results));
  if (target.has_matrix_unit) results = ops::with_pipelined_sums(builder, std::move(results));
}

std::optional<size_t> Lowered::position_of(hlo::Value value) const {
  const auto end = std::ranges::upper_bound(ends_, std::pair(value.id(), SIZE_MAX));
  return end == ends_.end() ? std::nullopt : std::optional(end->second);
}

}  // namespace torch_tpu::graph
