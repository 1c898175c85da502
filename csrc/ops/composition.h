// Operations that are made of others, or of a module from elsewhere.
#pragma once

#include <memory>

#include "ops/operation.h"

namespace torch_tpu::ops {

using Part = std::shared_ptr<const Operation>;

/// Its operands are a flag, then those of each part, and its scalars those of each part.
Operation branch(const Part& if_true, const Part& if_false);

/// Its operands and scalars are those of each part. The results of `body` take the place of the
/// first operands of both.
Operation loop(const Part& condition, const Part& body);

/// StableHLO functions whose names no other module has.
struct Module {
  std::string name, entry;
  std::string functions;
  /// The same for a target that runs Mosaic kernels, if that differs. Or else why there is none.
  std::string with_mosaic, mosaic_error;
  std::vector<hlo::Type> operands, results;
};

Operation call(Module module);

}  // namespace torch_tpu::ops
