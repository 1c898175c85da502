// A cut, translated for its exact sizes.
#pragma once

#include <string>
#include <vector>

#include "graph/cut.h"
#include "ops/translation.h"

namespace torch_tpu::graph {

struct Lowered {
  /// `outputs` are the indices of the cut's values to return.
  Lowered(const Cut& cut, std::vector<uint32_t> outputs, const ops::Target& target);

  /// The index of the node whose lowering made `value`.
  size_t node_of(hlo::Value value) const;

  ops::Translation translation;
  std::vector<uint32_t> outputs;
  std::vector<std::string> donations;
  hlo::Values inputs, values;
  hlo::Values results;      // the outputs, and then the flag if there are checks
  int32_t step_faults = 0;  // how many of the first checks keep a training step from writing

 private:
  std::vector<uint32_t> ends_;  // the builder's count of values after each node
};

/// The attribute that donates each input, or nothing, given the types of the program's buffers.
std::vector<std::string> donations(const Cut& cut, std::span<const uint32_t> outputs,
                                   const std::vector<hlo::Type>& input_types,
                                   const std::vector<hlo::Type>& output_types);

}  // namespace torch_tpu::graph
