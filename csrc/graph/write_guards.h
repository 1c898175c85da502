// Keeps a failed check from changing the tensors that outlive its program.
//
// A write takes effect only if the checks that its value depends on have passed. One that is part
// of a training step needs all the step's checks.
#pragma once

#include <map>
#include <unordered_set>

#include "graph/lowering.h"

namespace torch_tpu::graph {

class WriteGuards {
 public:
  WriteGuards(const Graph& graph, ops::Translation& translation, Values& values);

  /// Call it as soon as node `index` has been lowered.
  void before_sharing_checks(size_t index);
  /// Call it once the replicas share that node's checks. It may replace the values so far.
  void after_node(size_t index);

  /// How many of the program's first checks are the step's.
  size_t step_checks() const { return step_checks_; }

 private:
  void forward(const Node& node);
  hlo::Value both(hlo::Value a, hlo::Value b);

  const Graph& graph_;
  ops::Translation& translation_;
  Values& values_;
  size_t step_check_end_ = 0;  // one more than the index of the step's last node with a check
  size_t step_checks_ = 0;

  size_t next_check_ = 0, next_write_ = 0;
  Values passed_;  // for each value, the checks behind it; absent if there are none
  /// This replica's checks behind and within the node, if that is a captured graph outside
  /// training.
  hlo::Values own_checks_;
  hlo::Value step_passed_;
  std::unordered_set<uint32_t> implied_;  // the conditions that hold if `step_passed_` does
  /// The values that were written before the step's last check, and what they replaced.
  std::map<Slot, hlo::Value> early_;
};

}  // namespace torch_tpu::graph
