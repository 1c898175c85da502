// Indices that come from a sort's order, with which a mixture of experts moves its tokens.
#pragma once

#include "ops/common.h"

namespace torch_tpu::ops {

/// The topic under which a floored quotient of integers has its dividend and its divisor.
inline constexpr const char* kQuotient = "quotient";

/// Whether `index` is known to hold places that a sort or a top_k gave, in an axis of at most
/// `size`.
bool are_sorted_places(Value index, int64_t size);

/// The elements of `x` in any order. Where they follow from a sort's order alone, they come from an
/// iota, and so need not wait for what is sorted.
Value in_any_order(Value x);

/// Whether the vector `index` is known to name each of `size` places equally often.
bool names_each_evenly(const Op& op, Value index, int64_t size);

/// A scatter of slices along `axis` by such an index, as gathers. A TPU's scatter reads, combines
/// and writes one slice after another.
Value scatter_evenly(Value x, int64_t axis, Value index, Value updates, const Combiner& combine);

}  // namespace torch_tpu::ops
