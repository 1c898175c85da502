#include "graph/write_guards.h"

#include "graph/undo.h"
#include "ops/overwrite.h"

namespace torch_tpu::graph {

using hlo::Value;

WriteGuards::WriteGuards(const Cut& cut, ops::Translation& translation, const hlo::Values& inputs)
    : cut_(cut), translation_(translation), inputs_(inputs) {
  if (cut.checked_writes.empty()) return;
  in_step_ = step_nodes(cut);
  size_t check_end = 0;
  for (size_t i = 0; i < cut.nodes.size(); ++i) {
    const Node& node = *cut.nodes[i];
    if (node.operation->has_checks) check_end = i + 1;
    if (node.taped || node.backward) step_check_end_ = check_end;
  }
}

Value WriteGuards::value_at(uint32_t slot, const hlo::Values& values) const {
  return ((slot & Cut::kInput) != 0 ? inputs_ : values)[slot & ~Cut::kInput];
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

void WriteGuards::after_node(size_t index, hlo::Values& values) {
  if (cut_.checked_writes.empty()) return;
  Value passed;
  for (const Array* operand : cut_.nodes[index]->operands) {
    if ((operand->slot & Cut::kInput) == 0) passed = both(passed, passed_[operand->slot]);
  }
  for (; next_check_ < translation_.checks().size(); ++next_check_) {
    const Value check = translation_.checks()[next_check_];
    if (index < step_check_end_) {
      step_passed_ = both(step_passed_, check);
      implied_.insert({check.id(), step_passed_.id()});
      ++step_checks_;
    }
    passed = both(passed, check);
  }
  const bool waits = in_step_[index] && index + 1 < step_check_end_;
  if (in_step_[index] && !waits) passed = both(passed, step_passed_);
  passed_.resize(values.size(), passed);

  const auto& writes = cut_.checked_writes;
  for (; next_write_ < writes.size() && writes[next_write_].node == index; ++next_write_) {
    const Cut::Write& write = writes[next_write_];
    const Value before = value_at(write.before, values);
    if (const auto earlier = early_.find(write.before);
        waits || (earlier != early_.end() && index < step_check_end_)) {
      early_[write.value] = earlier == early_.end() ? before : earlier->second;
    } else if (passed) {
      values[write.value] = ops::written_if(passed, values[write.value], before);
    }
  }
  if (index + 1 != step_check_end_ || !step_passed_) return;
  for (const auto& [value, before] : early_)
    values[value] = ops::written_if(step_passed_, values[value], before);
}

}  // namespace torch_tpu::graph
