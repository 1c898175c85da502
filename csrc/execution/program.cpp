#include "execution/program.h"

#include <algorithm>

#include "execution/schedule.h"
#include "hlo/blocked_logits.h"
#include "runtime/memory_pressure.h"
#include "runtime/runtime.h"

namespace torch_tpu::execution {
namespace {

// A value that stayed pending would keep the old table, and so the update would copy it.
bool updates_a_table(const Segment& segment) {
  return std::ranges::any_of(segment.nodes, [](const Node* node) {
    return node->operation->writes_rows() &&
           node->operands[0]->type->bytes() >= policy::kTableBytes &&
           graph::is_input(node->operands[0]->slot) && node->operands[0]->holders == 0;
  });
}

bool can_serve(const Program& program, const Segment& segment) {
  int64_t unwanted_bytes = 0;
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    if (!std::ranges::binary_search(segment.outputs, program.outputs[i])) {
      unwanted_bytes += program.output_bytes[i];
    }
  }
  // It was compiled while hooks kept the activations, say.
  if (unwanted_bytes > program.spare_bytes) return false;
  if (std::ranges::includes(program.outputs, segment.outputs)) return true;
  if (*program.needs_all_outputs || updates_a_table(segment)) return false;
  return std::ranges::all_of(segment.outputs, [&](uint32_t index) {
    const Array& output = *segment.values[index];
    return std::ranges::binary_search(program.outputs, index) ||
           output.references == output.holders + output.uses;
  });
}

template <typename Nodes, typename OperationOf>
std::string describe(const Nodes& nodes, const OperationOf& operation_of) {
  const auto bytes = [&](const auto& node) { return operation_of(node).results[0].bytes(); };
  const ops::Operation& largest = operation_of(*std::ranges::max_element(nodes, {}, bytes));
  return str("a program of ", nodes.size(), " op(s), whose largest result is ", largest.name,
             " of shape ", largest.results[0].dims, ',');
}

}  // namespace

std::string describe(const Segment& segment) {
  if (segment.is_lone_collective()) return segment.nodes[0]->operation->name;
  return describe(segment.nodes, [](const Node* node) -> auto& { return *node->operation; });
}

PJRT_Buffer* ScalarBuffer::on(int device, std::vector<uint32_t> words) {
  if (device != device_ || words != words_) {
    buffer_ =
        upload_with_room(device, {hlo::DType::U32, {std::ssize(words)}}, pjrt::HostData::of(words));
    words_ = std::move(words);
    device_ = device;
  }
  return buffer_.get();
}

Code::Code(ops::Translation& translation, hlo::Values results,
           const std::vector<std::string>& donations, const ops::Mesh& mesh, Purpose purpose) {
  hlo::Builder& builder = translation.builder();
  const ops::Target& target = translation.target();
  results = with_blocked_logits(
      builder, std::move(results),
      target.has_matrix_unit ? policy::kLogitRowsOnMatrixUnits : policy::kLogitRows);
  Runtime::get().kernels().link(builder, results, target, purpose);
  source = {builder.text(results), builder.function({}).arguments.size()};
  source.replicas = mesh.replicas;
  if (!mesh.replicas.empty()) digest = Digest().add(source.text).add(mesh.replicas);
  for (int64_t i = 0; i < std::ssize(donations); ++i) {
    if (!donations[i].empty()) donated.push_back(i);
  }
}

Program::Program(const Segment& segment, std::vector<graph::Slot> returned)
    : name(std::make_shared<std::string>(describe(segment))),
      shapeless_hash(segment.shapeless_hashes().back()),
      outputs(std::move(returned)) {
  for (const Array* input : segment.inputs) spare_bytes += input->type->bytes();
  std::vector<int64_t> bytes;
  for (const Node* node : segment.nodes) {
    weight += node->operation->weight;
    for (const hlo::Type& type : node->operation->results) bytes.push_back(type.bytes());
  }
  for (int64_t each : bytes) spare_bytes += each / 16;
  for (graph::Slot output : outputs) output_bytes.push_back(bytes[output]);
}

Program::Program(const graph::Graph& part)
    : name(std::make_shared<std::string>(
          describe(part.nodes, [](const graph::Node& node) -> auto& { return *node.operation; }))),
      outputs(part.outputs),
      is_part(true) {
  for (const graph::Node& node : part.nodes) shapeless_hash.add(node.operation->shapeless_hash);
  for (graph::Slot output : outputs) output_bytes.push_back(part.type(output).bytes());
}

Event Program::event(std::string kind, bool training) const {
  return {.kind = std::move(kind),
          .name = *name,
          .start = Event::now(),
          .shapeless_hash = shapeless_hash.high,
          .training = training,
          .is_part = is_part,
          .is_changing = schedule && !schedule->is_too_long,
          .is_too_long = schedule && schedule->is_too_long};
}

bool Program::serves(const Segment& segment) const {
  if (segment.is_joint()) return std::ranges::includes(outputs, segment.outputs);
  return outputs == segment.outputs || (segment.is_adaptable_step() && can_serve(*this, segment));
}

}  // namespace torch_tpu::execution
