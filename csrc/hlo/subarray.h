// A value seen as a box within a larger array, so that the box itself need not be copied out.
#pragma once

#include <optional>

#include "hlo/ops.h"

namespace torch_tpu::hlo {

struct Subarray {
  /// One axis of the larger array.
  struct Axis {
    int64_t length, size;
    Value start;    // a 32-bit integer; absent if the box has the whole axis
    int64_t place;  // among the value's axes, or -1 where `size` is 1
  };

  /// If `x` is a dynamic_slice, after any transposes, and reshapes that leave it a box. The slice
  /// must lie within its array, as a view's does.
  static std::optional<Subarray> of(Value x);

  /// The larger array, with `axes`.
  Value whole() const;
  /// Null for an axis of size 1.
  const Axis* at(int64_t place) const;

  Value source;  // `whole` in another shape
  std::vector<Axis> axes;
};

Value without_reshapes(Value x);

}  // namespace torch_tpu::hlo
