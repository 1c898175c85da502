// Padded axes in a program that is being built: their lengths and masks, and moves between layouts.
#pragma once

#include "bounds/plan.h"
#include "hlo/ops.h"
#include "ops/translation.h"

namespace torch_tpu::bounds {

/// Whether all of its padding is at its end.
bool is_compact(const Layout& layout);
bool is_fixed(const Layout& layout);
hlo::Value resize_axis(hlo::Value x, int64_t axis, int64_t size);

/// Lengths are the program's scalars, numbered as their quantities are.
class Axes {
 public:
  Axes(ops::Translation& translation, const Dims& bounds)
      : translation_(translation), bounds_(bounds) {}

  int64_t bound(const Layout& layout) const { return size_of(layout, bounds_); }
  hlo::Value length(const Layout& layout) const;
  /// A vector that is true where the axis has an element.
  hlo::Value valid(const Layout& layout) const;
  /// A vector of each place's position in the exact axis.
  hlo::Value positions(const Layout& layout) const;
  /// The inverse: where the elements at `positions` lie.
  hlo::Value places(const Layout& layout, hlo::Value positions) const;

  hlo::Value fill_padding(hlo::Value x, int64_t axis, const Layout& layout,
                          const hlo::Term& fill) const;
  /// Moves the elements along `axis` to its start.
  hlo::Value compact(hlo::Value x, int64_t axis, const Layout& layout) const;
  /// The inverse, from an axis of any size.
  hlo::Value spread(hlo::Value x, int64_t axis, const Layout& layout) const;
  /// The elements at start, start + step, ..., which lie within `from`, in the layout `to`.
  hlo::Value take(hlo::Value x, int64_t axis, const Layout& from, const hlo::Term& start,
                  const hlo::Term& step, const Layout& to) const;

 private:
  hlo::Value length(const Factor& factor) const;
  hlo::Value counting(const Layout& layout) const;

  ops::Translation& translation_;
  const Dims& bounds_;
};

}  // namespace torch_tpu::bounds
