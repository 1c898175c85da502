// A program's run-time scalars travel as one array of 32-bit words. The host converts each to the
// type that its lowering asks for, so that no 64-bit type enters a program that does not need one.
#pragma once

#include <span>
#include <vector>

#include "ops/operation.h"

namespace torch_tpu::ops {

class Packing {
 public:
  /// Appends a use, and returns its value in the program.
  hlo::Value add(hlo::Builder& builder, hlo::Value words, ScalarUse use);
  /// The same for `count` integers in a row, as a vector of words.
  hlo::Value add_words(hlo::Builder& builder, hlo::Value words, uint32_t first, int64_t count);

  std::vector<uint32_t> pack(std::span<const Number> scalars) const;
  const std::vector<ScalarUse>& uses() const { return uses_; }

 private:
  std::vector<ScalarUse> uses_;
};

/// The same value as a constant, which XLA cannot fold into a different result.
hlo::Value opaque_constant(hlo::Builder& builder, const Number& number, hlo::DType dtype);

}  // namespace torch_tpu::ops
