#include "graph/write_guards.h"

#include "ops/overwrite.h"

namespace torch_tpu::graph {

using hlo::Value;

WriteGuards::WriteGuards(const Graph& graph, ops::Translation& translation, Values& values)
    : graph_(graph),
      translation_(translation),
      values_(values),
      passed_{hlo::Values(graph.inputs.size()), hlo::Values(graph.types.size())} {
  size_t check_end = 0;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    if (node.operation->has_checks) check_end = i + 1;
    if (node.taped || node.backward) step_check_end_ = check_end;
  }
}

Value WriteGuards::both(Value a, Value b) {
  if (!a || !b) return a ? a : b;
  if (a.id() == b.id()) return a;
  if (!implied_.contains(a.id()) || !implied_.contains(b.id())) return a & b;
  if (a.id() == step_passed_.id() || b.id() == step_passed_.id()) return step_passed_;
  const Value result = a & b;
  implied_.insert(result.id());
  return result;
}

void WriteGuards::forward(const Node& node) {
  for (size_t i = 0; i < node.results.size(); ++i) {
    passed_[node.results[i]] = passed_[node.operands[i]];
    if (const auto earlier = early_.find(node.operands[i]); earlier != early_.end())
      early_[node.results[i]] = earlier->second;
  }
}

void WriteGuards::before_sharing_checks(size_t index) {
  const Node& node = graph_.nodes[index];
  own_checks_.clear();
  if (graph_.checked_writes.empty() || !node.operation->is_captured || node.in_step) return;
  own_checks_.assign(translation_.checks().begin() + static_cast<ptrdiff_t>(next_check_),
                     translation_.checks().end());
  std::unordered_set<uint32_t> seen;
  for (Slot operand : node.operands) {
    const Value behind = passed_[operand];
    if (behind && seen.insert(behind.id()).second) own_checks_.push_back(behind);
  }
}

void WriteGuards::after_node(size_t index) {
  if (graph_.checked_writes.empty()) return;
  const Node& node = graph_.nodes[index];
  if (node.forwards) {
    forward(node);
    return;
  }
  Value passed;
  for (Slot operand : node.operands) passed = both(passed, passed_[operand]);
  for (; next_check_ < translation_.checks().size(); ++next_check_) {
    const Value check = translation_.checks()[next_check_];
    if (index < step_check_end_) {
      step_passed_ = both(step_passed_, check);
      implied_.insert({check.id(), step_passed_.id()});
      ++step_checks_;
    }
    passed = both(passed, check);
  }
  const bool waits = node.in_step && index + 1 < step_check_end_;
  if (node.in_step && !waits) passed = both(passed, step_passed_);

  const std::vector<Write>& writes = graph_.checked_writes;
  for (Slot result : node.results) {
    passed_[result] = passed;
    if (next_write_ == writes.size() || writes[next_write_].value != result) continue;
    const Slot before = writes[next_write_++].before;
    if (const auto earlier = early_.find(before);
        waits || (earlier != early_.end() && index < step_check_end_)) {
      early_[result] = earlier == early_.end() ? values_[before] : earlier->second;
    } else if (passed &&
               (own_checks_.empty() ||
                !ops::guard_partial_writes(own_checks_, values_[result], values_[before]))) {
      values_[result] = ops::written_if(passed, values_[result], values_[before]);
    }
  }
  if (index + 1 != step_check_end_ || !step_passed_) return;
  for (const auto& [value, before] : early_)
    values_[value] = ops::written_if(step_passed_, values_[value], before);
}

}  // namespace torch_tpu::graph
