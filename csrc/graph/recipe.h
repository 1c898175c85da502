// What a cut does, apart from its data, so that it can outlive its nodes.
#pragma once

#include "graph/cut.h"
#include "graph/recomputation.h"
#include "ops/translation.h"

namespace torch_tpu::graph {

class Recipe {
 public:
  explicit Recipe(const Cut& cut);

  /// The value of each of the cut's results. `scalars` numbers the cut's among the program's.
  /// `after_node` gets each node's index, and may replace the values so far.
  hlo::Values lower(ops::Translation& translation, const hlo::Values& inputs,
                    std::span<const uint32_t> scalars,
                    const std::function<void(size_t, hlo::Values&)>& after_node = {}) const;

 private:
  struct Step {
    std::shared_ptr<const ops::Operation> operation;
    std::vector<uint32_t> operands;  // slots
    uint32_t site;
  };

  std::vector<Step> steps_;
  std::vector<uint32_t> scalar_slots_;
  std::vector<Recomputation> repeats_;
};

}  // namespace torch_tpu::graph
