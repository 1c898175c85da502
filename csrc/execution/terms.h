// What the ranks that launch a segment together must agree on, to make the same program of it.
#pragma once

#include <optional>
#include <vector>

#include "trace/segment.h"

namespace torch_tpu::execution {

using KnownScalars = std::vector<std::optional<ops::Number>>;

struct Terms {
  ops::Mesh mesh;
  std::vector<graph::Slot> outputs;  // all that any rank needs
  KnownScalars known_scalars;        // those in which the ranks are alike
};

/// What this rank tells the others. It needs the global lock.
ops::Facts own_facts(const trace::Segment& segment);
/// From the facts of all ranks. Nothing if their groups make no mesh.
std::optional<Terms> terms_of(const trace::Segment& segment, const ops::Facts& facts);

}  // namespace torch_tpu::execution
