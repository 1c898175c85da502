// The parts of a backward pass that repeat its forward pass, as activation checkpointing does.
//
// XLA would merge such a part with the original, or schedule it early, and either way keep the
// activations. One barrier over its sources and the gradients so far prevents both.
#pragma once

#include <vector>

#include "graph/cut.h"

namespace torch_tpu::graph {

struct Recomputation {
  size_t begin, end;  // among the cut's nodes
  /// The slots that it reads of what was there before the backward pass.
  std::vector<uint32_t> sources;
  /// The slots that the backward pass has computed before it, and will still use.
  std::vector<uint32_t> gradients;
};

/// In order.
std::vector<Recomputation> recomputations(const Cut& cut);

}  // namespace torch_tpu::graph
