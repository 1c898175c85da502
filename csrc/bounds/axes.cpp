#include "bounds/axes.h"

#include <algorithm>
#include <ranges>

#include "ops/common.h"

namespace torch_tpu::bounds {
namespace {

void check_countable(int64_t size) {
  require(hlo::index_type(size) == DType::I32, "an axis is too long to be bounded");
}

Value pick(Value x, int64_t axis, Value places) {
  return gather(x, ops::as_coordinates(places), ops::slices_along(axis, x.rank(), 1));
}

}  // namespace

bool is_compact(const Layout& layout) {
  return std::ranges::all_of(layout | std::views::drop(1), &Factor::fixed);
}

bool is_fixed(const Layout& layout) { return std::ranges::all_of(layout, &Factor::fixed); }

Value resize_axis(Value x, int64_t axis, int64_t size) {
  Dims dims = x.dims();
  dims[axis] = size;
  return resize(x, dims);
}

Value Axes::length(const Factor& factor) const {
  if (factor.fixed()) return constant(translation_.builder(), DType::I32, factor.size);
  return translation_.scalar({static_cast<uint32_t>(factor.quantity), DType::I32});
}

Value Axes::length(const Layout& layout) const {
  check_countable(bound(layout));
  Value total = length(layout.at(0));
  for (const Factor& factor : layout | std::views::drop(1)) total = total * length(factor);
  return total;
}

Value Axes::counting(const Layout& layout) const {
  check_countable(bound(layout));
  return iota(translation_.builder(), {DType::I32, {bound(layout)}}, 0);
}

Value Axes::valid(const Layout& layout) const {
  Value rest = counting(layout);
  if (is_compact(layout)) return rest < length(layout);
  Value all = full(translation_.builder(), {DType::Bool, rest.dims()}, true);
  for (const Factor& factor : std::views::reverse(layout)) {
    if (!factor.fixed()) all = all & (remainder(rest, factor.in(bounds_)) < length(factor));
    rest = rest / factor.in(bounds_);
  }
  return all;
}

Value Axes::positions(const Layout& layout) const {
  Value rest = counting(layout);
  if (is_compact(layout)) return rest;
  Value position = full_like(rest, 0);
  Value stride = scalar_like(rest, 1);
  for (const Factor& factor : std::views::reverse(layout)) {
    position = position + remainder(rest, factor.in(bounds_)) * stride;
    rest = rest / factor.in(bounds_);
    stride = stride * length(factor);
  }
  return position;
}

Value Axes::places(const Layout& layout, Value positions) const {
  if (is_compact(layout)) return positions;
  Value place = full_like(positions, 0);
  int64_t stride = 1;
  for (const Factor& factor : std::views::reverse(layout)) {
    const Value size = convert(length(factor), positions.dtype());
    place = place + remainder(positions, size) * stride;
    positions = positions / size;
    stride *= factor.in(bounds_);
  }
  return place;
}

Value Axes::fill_padding(Value x, int64_t axis, const Layout& layout, const Term& fill) const {
  return is_fixed(layout) ? x : select(ops::along(valid(layout), x, axis), x, fill);
}

Value Axes::compact(Value x, int64_t axis, const Layout& layout) const {
  return is_compact(layout) ? x : pick(x, axis, places(layout, counting(layout)));
}

Value Axes::spread(Value x, int64_t axis, const Layout& layout) const {
  return is_compact(layout) ? resize_axis(x, axis, bound(layout))
                            : pick(x, axis, positions(layout));
}

Value Axes::take(Value x, int64_t axis, const Layout& from, const Term& start, const Term& step,
                 const Layout& to) const {
  if (!is_compact(from) || !is_compact(to) || !step.integer) {
    return pick(x, axis, places(from, start + positions(to) * step));
  }
  const int64_t reach = std::max<int64_t>(((bound(to) - 1) * *step.integer) + 1, 0);
  if (start.integer) {
    const int64_t end = *start.integer + reach;
    return slice_in_dim(resize_axis(x, axis, std::max(end, x.size(axis))), axis, *start.integer,
                        end, *step.integer);
  }
  // XLA would move a slice whose padding reaches past the end.
  if (!is_fixed(to)) x = resize_axis(x, axis, x.size(axis) + reach);
  return slice_in_dim(dynamic_slice_in_dim(x, axis, start.value, reach), axis, 0, reach,
                      *step.integer);
}

}  // namespace torch_tpu::bounds
