#include "graph/recipe.h"

#include <unordered_map>

#include "graph/events.h"
#include "hlo/ops.h"

namespace torch_tpu::graph {

Recipe::Recipe(const Cut& cut) : scalar_slots_(cut.scalar_slots), repeats_(recomputations(cut)) {
  steps_.reserve(cut.nodes.size());
  for (const Node* node : cut.nodes) {
    Step& step = steps_.emplace_back(Step{node->operation, {}, node->site});
    for (const Array* operand : node->operands) step.operands.push_back(operand->slot);
  }
}

hlo::Values Recipe::lower(ops::Translation& translation, const hlo::Values& inputs,
                          std::span<const uint32_t> scalars,
                          const std::function<void(size_t, hlo::Values&)>& after_node) const {
  hlo::Values values;
  const auto value_at = [&](uint32_t slot) {
    return ((slot & Cut::kInput) != 0 ? inputs : values)[slot & ~Cut::kInput];
  };
  auto repeat = repeats_.begin();
  std::unordered_map<uint32_t, hlo::Value> guarded;
  auto next_scalar = scalar_slots_.begin();
  for (size_t i = 0; i < steps_.size(); ++i) {
    if (repeat != repeats_.end() && i == repeat->end) {
      guarded.clear();
      ++repeat;
    } else if (repeat != repeats_.end() && i == repeat->begin) {
      hlo::Values tied;
      for (uint32_t slot : repeat->sources) tied.push_back(value_at(slot));
      for (uint32_t slot : repeat->gradients) tied.push_back(values[slot]);
      translation.builder().set_location("torch.utils.checkpoint");
      tied = hlo::optimization_barrier(tied);
      auto next = tied.begin();
      for (uint32_t slot : repeat->sources) guarded[slot] = *next++;
      for (uint32_t slot : repeat->gradients) values[slot] = *next++;
    }
    const Step& step = steps_[i];
    hlo::Values operands;
    for (uint32_t slot : step.operands) {
      const auto found = guarded.find(slot);
      operands.push_back(found == guarded.end() ? value_at(slot) : found->second);
    }
    if (step.site != 0 && watcher().sites_in_programs) translation.scope = site_label(step.site);
    std::vector<uint32_t> own(step.operation->scalar_count);
    for (uint32_t& number : own) number = scalars[*next_scalar++];
    for (hlo::Value result : ops::Op(*step.operation, translation, operands, own).lower()) {
      if (result) values.push_back(result);
    }
    if (after_node) after_node(i, values);
  }
  return values;
}

}  // namespace torch_tpu::graph
