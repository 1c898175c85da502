// When a collective may wait to join the program around it.
#pragma once

#include <cstdint>

namespace torch_tpu::trace {

enum class Fusing : uint8_t {
  Never,
  InSteps,          // inside training steps that repeat
  AlsoBeforeSteps,  // and where it brings their weights
  Likely,           // in a loop that all ranks probably run alike, although it trains nothing
  Promised,         // in `spmd_safe`, where all ranks have the same ops
};

}  // namespace torch_tpu::trace
