// A segment as many launches of small programs. None of its inputs is donated, so until the last
// part has been launched a failure has changed nothing.
#pragma once

#include "execution/program.h"

namespace torch_tpu::execution {

struct Part {
  std::shared_ptr<const Program> program;
  std::vector<hlo::Type> inputs;
};

struct Schedule {
  /// Values are numbered with the segment's inputs first.
  struct Step {
    std::shared_ptr<const Part> part;
    std::vector<uint32_t> inputs, outputs;
    std::vector<uint32_t> scalars;  // places among the segment's
  };

  struct Launched {
    /// Its event is the last part's.
    pjrt::LoadedExecutable::Launch launch;
    std::vector<pjrt::Event> earlier;
    std::vector<std::shared_ptr<const bounds::Padding>> paddings;  // of the outputs
    int64_t peak_bytes = 0;  // of the values that were alive at once, with a part's temporaries
  };

  /// Without the global lock. It waits for the parts that have checks, and gives nothing if one
  /// fails: only a whole program knows which writes that holds back.
  std::optional<Launched> launch(std::span<const ArrayRef> inputs,
                                 std::span<const ops::Number> scalars, int device) const;

  std::vector<Step> steps;
  std::vector<uint32_t> outputs;
  /// For each value, the step after which it is dropped, if there is one.
  std::vector<size_t> last_steps;

  /// It is for a graph that would take too long to compile whole.
  bool is_too_long = false;
};

}  // namespace torch_tpu::execution
