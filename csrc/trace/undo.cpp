#include "trace/undo.h"

#include <algorithm>

#include "trace/storage.h"

namespace torch_tpu::trace {
namespace {

// A batch norm counts its batches just before its own op.
bool counts_for(const Node& node, const Node& next) {
  const hlo::Type& type = node.operation->results[0];
  return next.taped && !node.operands.empty() && type.rank() == 0 && is_integer(type.dtype);
}

int64_t bytes_of(const Node* node) { return node->operation->results[0].bytes(); }

bool writes_a_parameter(const Node& node) {
  return std::ranges::any_of(node.results, [](const Array* result) {
    return result != nullptr && result->written_to != nullptr && result->written_to->is_parameter;
  });
}

// Adds the nodes that use the result of a marked one.
std::vector<bool> with_dependents(const Segment& segment, std::vector<bool> marked) {
  std::vector<bool> of_value;
  const auto is_marked = [&](const Array* operand) {
    return !graph::is_input(operand->slot) && of_value[operand->slot];
  };
  for (size_t i = 0; i < segment.nodes.size(); ++i) {
    marked[i] = marked[i] || std::ranges::any_of(segment.nodes[i]->operands, is_marked);
    of_value.resize(of_value.size() + segment.nodes[i]->results.size(), marked[i]);
  }
  return marked;
}

std::vector<bool> by_value(const Segment& segment, const std::vector<bool>& by_node) {
  std::vector<bool> marked;
  for (size_t i = 0; i < segment.nodes.size(); ++i)
    marked.resize(marked.size() + segment.nodes[i]->results.size(), by_node[i]);
  return marked;
}

// Whether most of the memory is for what comes after the step, such as an evaluation.
bool is_outweighed(const Segment& segment, const Trace& trace) {
  size_t end = trace.optimizer_steps.empty() ? 0 : trace.optimizer_steps.back().end;
  for (const Node* node : segment.nodes) {
    if (node->trains() || writes_a_parameter(*node)) end = std::max(end, node->position + 1);
  }
  int64_t excess = 0;
  for (const Node* node : segment.nodes) excess += (node->position < end ? -1 : 1) * bytes_of(node);
  return excess > 0;
}

}  // namespace

std::vector<bool> step_nodes(const Segment& segment, size_t from) {
  std::vector<bool> marked;
  for (size_t i = 0; i < segment.nodes.size(); ++i) {
    const Node& node = *segment.nodes[i];
    if (node.backward) from = std::min(from, node.position);
    // An optimizer's first zeros are its state before the step.
    const bool late = node.position >= from && !node.operands.empty();
    marked.push_back(late || node.taped ||
                     (i + 1 < segment.nodes.size() && counts_for(node, *segment.nodes[i + 1])));
  }
  return with_dependents(segment, std::move(marked));
}

std::vector<bool> doubtful_values(const Segment& segment, bool has_other_checks) {
  const bool any = has_other_checks || std::ranges::any_of(segment.inputs, &Array::doubtful);
  if (!any || segment.training_end == 0) return std::vector<bool>(segment.values.size(), any);
  std::vector<bool> marked(segment.nodes.size());
  for (size_t i = segment.training_end; i < marked.size(); ++i) {
    const Node& node = *segment.nodes[i];
    marked[i] = node.operation->has_checks || std::ranges::any_of(node.operands, &Array::doubtful);
  }
  return by_value(segment, with_dependents(segment, std::move(marked)));
}

size_t end_of_earlier_steps(const Trace& trace, std::span<Node* const> nodes) {
  const auto first = std::ranges::find_if(nodes, &Node::trains);
  if (first == nodes.end()) return 0;
  size_t end = 0;
  for (const Node* node : std::span(nodes.begin(), first)) {
    if (writes_a_parameter(*node)) end = node->position + 1;
  }
  for (const Trace::OptimizerStep& step : trace.optimizer_steps) {
    if (step.has_ended && step.end <= (*first)->position) end = std::max(end, step.end);
  }
  return end;
}

void undo_step(Trace& trace, const Error& error) {
  const Segment segment(trace.nodes_before(trace.end()));
  const bool too_large = error.kind() == Error::Kind::OutOfMemory && !segment.nodes.empty();
  const bool continues_a_step = is_of_a_launch(error);
  std::vector<bool> undone(segment.nodes.size());
  if (!too_large || !is_outweighed(segment, trace)) {
    size_t from = continues_a_step ? trace.begin() : SIZE_MAX;
    for (const Trace::OptimizerStep& step : trace.optimizer_steps) {
      from = std::min(from, step.begin);
      note_undone({&step.ticket, 1});
    }
    undone = step_nodes(segment, from);
  }
  if (too_large) {
    const auto largest = std::ranges::max_element(segment.nodes, {}, bytes_of);
    const auto is_smaller = [&](const Array* input) {
      return input->type->bytes() < bytes_of(*largest);
    };
    if (std::ranges::all_of(segment.inputs, is_smaller))
      undone[largest - segment.nodes.begin()] = true;
    undone = with_dependents(segment, std::move(undone));
  }
  const std::vector<bool> lost = by_value(segment, undone);

  std::vector<Array*> last_good(segment.values.size());
  std::vector<std::pair<Storage*, ArrayRef>> restored;
  for (const graph::Write& write : segment.writes()) {
    if (!lost[write.value]) continue;
    const bool good = graph::is_input(write.before) || !lost[write.before];
    Array* earlier = last_good[write.value] =
        good ? segment.at(write.before) : last_good[write.before];
    Storage* storage = segment.values[write.value]->written_to;
    if (storage != nullptr && earlier != nullptr) restored.emplace_back(storage, earlier);
  }
  for (const auto& [storage, value] : restored) storage->assign(value.get());
}

}  // namespace torch_tpu::trace
