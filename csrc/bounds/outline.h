// A program for exact sizes, taken apart into its structure and the numbers that sizes may change.
#pragma once

#include <functional>

#include "base/digest.h"
#include "hlo/builder.h"

namespace torch_tpu::bounds {

using hlo::Dims, hlo::DType, hlo::Instruction, hlo::Value, hlo::Values;

/// Valid while its builder is.
class Outline {
 public:
  Outline(const hlo::Builder& builder, const Values& results);

  const hlo::Builder& builder() const { return builder_; }
  const hlo::Region& function() const { return function_; }
  bool needs(const Instruction& instruction) const { return instruction.among(needed_); }
  /// Visits the needed instructions in order, those inside others too.
  void for_each(const std::function<void(const Instruction&)>& visit) const;

  /// Equal for programs that differ only in `numbers`. Sizes of 0 and 1 are structure, since they
  /// decide what is empty and what broadcasts.
  const Digest& structure() const { return structure_; }
  /// Stands for every size.
  const Digest& sizes() const { return sizes_; }
  /// Each size of each value, each amount of each instruction, and a hash of each table.
  const Dims& numbers() const { return numbers_; }
  size_t place_of_size(Value value, int64_t axis) const { return places_[value.id()] + axis; }
  size_t place_of_amount(const Instruction& instruction, size_t i) const {
    return places_[instruction.results[0].id()] - instruction.amounts.size() + i;
  }
  size_t place_of_table(const Instruction& table) const {
    return places_[table.results[0].id()] - 1;
  }

 private:
  void define(Value value);
  void use(const Values& values);
  void take(const hlo::Region& region);

  const hlo::Builder& builder_;
  hlo::Region function_;
  std::vector<bool> needed_;
  Digest structure_, sizes_;
  Dims numbers_;
  std::vector<uint32_t> places_, ordinals_;  // by a value's id
  uint32_t defined_ = 0;
};

}  // namespace torch_tpu::bounds
