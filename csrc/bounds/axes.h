// Padded axes in a program that is being built: their lengths and masks, and moves between layouts.
#pragma once

#include "bounds/plan.h"
#include "hlo/ops.h"
#include "ops/translation.h"

namespace torch_tpu::bounds {

using hlo::Term, hlo::Type;

/// Whether all of its padding is at its end.
bool is_compact(const Layout& layout);
bool is_fixed(const Layout& layout);
Value resize_axis(Value x, int64_t axis, int64_t size);

/// Lengths are the program's scalars, numbered as their quantities are.
class Axes {
 public:
  Axes(ops::Translation& translation, const Dims& bounds)
      : translation_(translation), bounds_(bounds) {}

  int64_t bound(const Layout& layout) const { return size_of(layout, bounds_); }
  Value length(const Layout& layout) const;
  /// A vector that is true where the axis has an element.
  Value valid(const Layout& layout) const;
  /// A vector of each place's position in the exact axis.
  Value positions(const Layout& layout) const;
  /// The inverse: where the elements at `positions` lie.
  Value places(const Layout& layout, Value positions) const;

  Value fill_padding(Value x, int64_t axis, const Layout& layout, const hlo::Term& fill) const;
  /// Moves the elements along `axis` to its start.
  Value compact(Value x, int64_t axis, const Layout& layout) const;
  /// The inverse, from an axis of any size.
  Value spread(Value x, int64_t axis, const Layout& layout) const;
  /// The elements at start, start + step, ..., which lie within `from`, in the layout `to`.
  Value take(Value x, int64_t axis, const Layout& from, const hlo::Term& start,
             const hlo::Term& step, const Layout& to) const;

 private:
  Value length(const Factor& factor) const;
  Value counting(const Layout& layout) const;

  ops::Translation& translation_;
  const Dims& bounds_;
};

}  // namespace torch_tpu::bounds
