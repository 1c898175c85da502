// Parts the nodes that need a compile for each size from those that can be padded.
#pragma once

#include <set>

#include "graph/pipeline.h"

namespace torch_tpu::graph {

/// Sets `starts_part` on both sides of the nodes at these positions, unless the rest is too little
/// to be worth more programs. Only padding finds such nodes, so it is not among `passes`.
Pass split_around(std::set<size_t> positions);

}  // namespace torch_tpu::graph
