// Runs a very small function on the host, which needs no compile. It has no products of matrices
// and no loops.
#pragma once

#include <optional>

#include "hlo/cells.h"

namespace torch_tpu::hlo {

/// Valid while its builder is.
class Evaluation {
 public:
  Evaluation(const Builder& builder, const Values& results);

  /// About how many cells it would compute. It is absent if an instruction cannot be evaluated.
  std::optional<int64_t> work() const { return work_of(function_, true); }
  std::vector<Cells> run(std::vector<Cells> arguments) const;

 private:
  std::optional<int64_t> work_of(const Region& region, bool is_function) const;

  Region function_;
  std::vector<bool> needed_;
};

}  // namespace torch_tpu::hlo
