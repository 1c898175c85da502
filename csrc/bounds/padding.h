// How an array lies in a buffer that is larger than it.
#pragma once

#include <span>

#include "hlo/builder.h"

namespace torch_tpu::bounds {

/// The buffer has the shape `bounds`. Its corner of the shape `lengths` holds the array's elements
/// in their order, and the rest means nothing.
struct Padding {
  hlo::Dims lengths, bounds;

  static Padding none(const hlo::Dims& dims) { return {dims, dims}; }
  bool operator==(const Padding&) const = default;

  /// The array's bytes, from the buffer's.
  void strip(std::span<const std::byte> buffer, std::span<std::byte> array) const;
  /// The buffer's bytes, with NaN in the padding, which would show if it reached a result.
  std::vector<std::byte> apply(hlo::DType dtype, std::span<const std::byte> array) const;
};

/// `x` cut or lengthened to `dims`. New elements are NaN.
hlo::Value resize(hlo::Value x, const hlo::Dims& dims);

/// A program that moves an array from one buffer to another. Between paddings of the same lengths
/// it does not depend on those.
std::string repadding_program(hlo::DType dtype, const Padding& from, const Padding& to);

}  // namespace torch_tpu::bounds
