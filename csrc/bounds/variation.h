// Which numbers have differed between programs of one structure, and which have gone together.
#pragma once

#include <optional>

#include "bounds/outline.h"

namespace torch_tpu::bounds {

/// Numbers that have been equal in every sample, such as all that are a sequence's length.
using Quantity = int64_t;

class Variation {
 public:
  /// The same with one more sample of an outline's numbers.
  Variation with(const Dims& numbers) const;

  size_t samples() const { return histories_.empty() ? 0 : histories_[0].size(); }
  size_t quantities() const { return histories_.size(); }
  Quantity at(size_t place) const { return quantities_[place]; }
  const Dims& history(Quantity quantity) const { return histories_[quantity]; }
  bool varies(Quantity quantity) const { return varies_[quantity]; }
  /// Each quantity's value in one sample.
  Dims sample(size_t index) const;
  /// Each quantity's value, unless `numbers` change a fixed one or split one in two.
  std::optional<Dims> read(const Dims& numbers) const;

 private:
  std::vector<uint32_t> quantities_;  // by place
  std::vector<Dims> histories_;
  std::vector<bool> varies_;
};

}  // namespace torch_tpu::bounds
