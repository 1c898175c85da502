// Makes the program of a segment: graph, passes, lowering, padding and compile.
#pragma once

#include "execution/executor.h"
#include "execution/terms.h"

namespace torch_tpu::execution {

struct Prepared {
  bool has_program = false;  // which is in the executor's cache
  /// If there are any, the positions at which to split the segment instead.
  std::vector<size_t> splits;
};

/// These give the lock up once they have the graph, and the segment is then no longer valid.
Prepared prepare(Lock& lock, const Segment& segment, const Device& device, bool may_split);
/// It says whether there is a program. There may be none if it could not be padded.
bool prepare_jointly(Lock& lock, const Segment& segment, const Device& device, Terms terms,
                     bool may_pad);

}  // namespace torch_tpu::execution
