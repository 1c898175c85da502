#include "trace/view_plan.h"

#include <algorithm>
#include <numeric>

#include "hlo/ops.h"
#include "ops/nested_writes.h"

namespace torch_tpu::trace {
namespace {

using hlo::Dims, hlo::DType, hlo::Type, hlo::Value;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

Value with_last_axis(Value x) { return reshape(x, hlo::concat(x.dims(), {1})); }

// The same bytes as another type, followed by zeros if that is longer.
Value reinterpret(Value x, const Type& type) {
  if (x.dtype() == type.dtype && x.numel() == type.numel()) return reshape(x, type.dims);
  if (x.dtype() != type.dtype) {
    if (x.dtype() == DType::Bool) x = convert(x, DType::U8);
    if (is_complex(x.dtype())) {
      x = hlo::concatenate({with_last_axis(real(x)), with_last_axis(imag(x))}, x.rank());
    }
  }
  const DType part = x.dtype() == type.dtype ? type.dtype : real_type(type.dtype);
  const int64_t size = byte_size(x.dtype());
  if (x.type().bytes() != type.bytes()) {
    x = pad_in_dim(reshape(x, {x.numel()}), 0, 0, 0, (type.bytes() / size) - x.numel());
  }
  if (const int64_t ratio = byte_size(part) / size; ratio > 1) {
    x = reshape(x, {x.numel() / ratio, ratio});
  }
  x = bitcast_convert(x, part);
  if (part != type.dtype) {
    x = reshape(x, hlo::concat(type.dims, {2}));
    x = complex(slice_in_dim(x, type.rank(), 0, 1), slice_in_dim(x, type.rank(), 1, 2));
  }
  return reshape(x, type.dims);
}

Type base_type(const View& view, const Type& stored) {
  // Other bytes than 0 and 1 would not survive as booleans.
  const DType dtype =
      view.dtype == DType::Bool && stored.dtype != DType::Bool ? DType::U8 : view.dtype;
  const int64_t size = byte_size(dtype);
  const bool covered = stored.bytes() >= view.storage->bytes();
  if (covered && size == byte_size(stored.dtype)) return {dtype, stored.dims};
  const int64_t unit = std::max(size, byte_size(stored.dtype));
  return {dtype, {ceil_div(std::max(stored.bytes(), view.storage->bytes()), unit) * unit / size}};
}

}  // namespace

Dims ViewPlan::Box::extents() const {
  Dims extents;
  for (size_t i = 0; i < sizes.size(); ++i) extents.push_back(((sizes[i] - 1) * steps[i]) + 1);
  return extents;
}

// Lays the runs, innermost first, over the axes of `base`. A run that fills an axis goes on in the
// next one.
std::optional<ViewPlan::Box> ViewPlan::fit(const std::vector<Run>& runs, int64_t offset,
                                           Dims base) {
  const size_t rank = base.size();
  Box box{std::move(base), Dims(rank), Dims(rank, 1), Dims(rank, 1)};
  std::vector<Run> left = runs;
  int64_t unit = 1;
  for (size_t axis = rank; axis-- > 0; unit *= box.base[axis]) {
    const int64_t length = box.base[axis];
    const int64_t start = box.starts[axis] = offset / unit % length;
    if (left.empty() || left.back().stride >= unit * length) continue;
    Run& run = left.back();
    if (run.stride % unit != 0) return std::nullopt;
    const int64_t step = box.steps[axis] = run.stride / unit;
    if (start + ((run.size - 1) * step) < length) {
      box.sizes[axis] = run.size;
      left.pop_back();
      if (!left.empty() && left.back().stride < unit * length) return std::nullopt;
    } else if (length % step == 0 && start < step && run.size % (length / step) == 0) {
      box.sizes[axis] = length / step;
      run = {run.size / box.sizes[axis], unit * length};
    } else {
      return std::nullopt;
    }
  }
  return left.empty() ? std::optional(std::move(box)) : std::nullopt;
}

ViewPlan::ViewPlan(const View& view, const Type& stored, Parts parts)
    : view_{view.dtype, {view.sizes.begin(), view.sizes.end()}},
      base_(base_type(view, stored)),
      offset_(view.offset),
      conjugate_(view.conjugate),
      negative_(view.negative) {
  view.check_bounds();
  for (int64_t axis = 0; axis < view_.rank(); ++axis) {
    if (view.sizes[axis] > 1 && view.strides[axis] != 0) axes_.push_back(axis);
  }
  view.sort_outermost_first(axes_);

  std::vector<Run> runs;
  for (int64_t axis : axes_) {
    Run run{view.sizes[axis], view.strides[axis]};
    if (!runs.empty() && runs.back().stride == run.size * run.stride) {
      run.size *= runs.back().size;
      runs.pop_back();
    }
    runs.push_back(run);
  }

  // The stored shape is tried first, because on a TPU a reshape can be a copy.
  box_ = fit(runs, view.offset, base_.dims);
  if (!box_) {
    Dims factors;
    int64_t rest = base_.numel();
    for (const Run& run : runs) {
      const int64_t unit = std::gcd(rest, run.stride);
      factors.push_back(std::exchange(rest, unit) / unit);
    }
    if (rest > 1) factors.push_back(rest);
    box_ = fit(runs, view.offset, factors);
  }
  if (!box_) {
    for (int64_t axis : axes_) strides_.push_back(view.strides[axis]);
    return;
  }

  const Dims extents = box_->extents();
  for (int64_t axis = 0; axis < std::ssize(extents); ++axis) {
    const int64_t size = extents[axis];
    const int64_t length = box_->base[axis];
    // Splitting an activation's last axis into a few equal parts (queries, keys and values, say) is
    // part of a model's structure, and an offset known only at run time is slow on that axis.
    const bool part = parts != Parts::Moving && axis > 0 && axis + 1 == std::ssize(extents) &&
                      size > 1 && length % size == 0 && length / size <= 4 &&
                      box_->starts[axis] % size == 0;
    if (size == length || (part && parts == Parts::Fixed)) continue;
    moving_.push_back(axis);
    assumes_last_ = part;
  }
}

std::vector<Scalar> ViewPlan::scalars() const {
  if (!box_) return {{ops::Number::of(offset_)}};
  std::vector<Scalar> scalars;
  for (int64_t axis : moving_) scalars.push_back({ops::Number::of(box_->starts[axis])});
  return scalars;
}

std::vector<ops::Argument> ViewPlan::structure() const {
  std::vector<Dims> lists{view_.dims,
                          axes_,
                          strides_,
                          moving_,
                          {static_cast<int64_t>(view_.dtype), conjugate_ ? 1 : 0, negative_ ? 1 : 0,
                           assumes_last_ ? 1 : 0}};
  if (box_) {
    Dims fixed = box_->starts;
    for (int64_t axis : moving_) fixed[axis] = 0;
    lists.insert(lists.end(), {box_->base, fixed, box_->sizes, box_->steps});
  }
  std::vector<ops::Argument> arguments{{.kind = ops::Argument::Kind::Shape, .type = base_}};
  for (Dims& list : lists)
    arguments.push_back({.kind = ops::Argument::Kind::Ints, .ints = std::move(list)});
  return arguments;
}

DType ViewPlan::start_type() const {
  int64_t longest = 0;
  for (int64_t length : box_ ? box_->base : base_.dims) longest = std::max(longest, length);
  return hlo::index_type(longest);
}

std::optional<int64_t> ViewPlan::assumed_start(const ops::Op& op) const {
  if (!assumes_last_) return std::nullopt;
  const Value start = op.scalar(moving_.size() - 1, start_type());
  const auto known = op.translation().known_scalar(start);
  if (!known) return std::nullopt;
  op.translation().assume_scalar(known->first);
  return known->second.integer;
}

hlo::Values ViewPlan::starts(const ops::Op& op, const Box& box) const {
  const DType dtype = start_type();
  hlo::Values values;
  for (int64_t start : box.starts) values.push_back(constant(op.builder(), dtype, start));
  for (uint32_t i = 0; i < moving_.size(); ++i) values[moving_[i]] = op.scalar(i, dtype);
  if (const auto start = assumed_start(op)) values.back() = constant(op.builder(), dtype, *start);
  return values;
}

Value ViewPlan::positions(const ops::Op& op) const {
  const Type type{hlo::index_type(base_.numel()), hlo::take(view_.dims, axes_)};
  Value at = broadcast_to(op.scalar(0, type.dtype), type.dims);
  for (int64_t i = 0; i < type.rank(); ++i) at = at + iota(op.builder(), type, i) * strides_[i];
  return with_last_axis(at);
}

Value ViewPlan::signs(Value x) const {
  if (conjugate_) x = conj(x);
  return negative_ ? -x : x;
}

Value ViewPlan::read(const ops::Op& op, Value stored) const {
  Value x = reinterpret(stored, base_);
  if (!box_) {
    x = gather(reshape(x, {x.numel()}), positions(op), {.indexed = {0}});
  } else if (const auto last = assumed_start(op); moving_.size() == (last ? 1 : 0)) {
    Dims fixed = box_->starts;
    if (last) fixed.back() = *last;
    Dims limits = box_->extents();
    std::ranges::transform(limits, fixed, limits.begin(), std::plus{});
    x = slice(reshape(x, box_->base), fixed, limits, box_->steps);
  } else {
    x = dynamic_slice(reshape(x, box_->base), starts(op, *box_), box_->extents());
    x = slice(x, Dims(x.rank()), x.dims(), box_->steps);
  }

  // Axes of size 1 keep their places, so that a plain permutation is one transpose.
  Dims sorted = axes_;
  std::ranges::sort(sorted);
  Dims order = hlo::range(view_.rank());
  Dims dims(view_.rank(), 1);
  for (size_t i = 0; i < axes_.size(); ++i) {
    order[axes_[i]] = sorted[i];
    dims[sorted[i]] = view_.dims[axes_[i]];
  }
  x = transpose(reshape(x, dims), order);
  return broadcast_to(signs(convert(x, view_.dtype)), view_.dims);
}

Value ViewPlan::write(const ops::Op& op, Value stored, Value update) const {
  update = convert(signs(convert(broadcast_to(update, view_.dims), view_.dtype)), base_.dtype);
  // Along an axis of stride 0 every element is the same place.
  Dims order = hlo::range(view_.rank());
  Dims limits(view_.rank(), 1);
  Dims sorted = axes_;
  std::ranges::sort(sorted);
  for (size_t i = 0; i < axes_.size(); ++i) {
    order[sorted[i]] = axes_[i];
    limits[axes_[i]] = view_.dims[axes_[i]];
  }
  update = transpose(slice(update, Dims(view_.rank()), limits), order);
  if (!stored) return reshape(update, base_.dims);

  const Value base = reinterpret(stored, base_);
  if (!box_) {
    const Value written = scatter(reshape(base, {base.numel()}), positions(op),
                                  reshape(update, hlo::take(view_.dims, axes_)), {.indexed = {0}},
                                  [](Value /*old*/, Value next) { return next; });
    return reshape(written, base_.dims);
  }
  const Value boxed = reshape(base, box_->base);
  update = reshape(update, box_->sizes);
  if (box_->extents() != box_->sizes) {
    const Dims none(update.rank());
    Dims gaps = box_->steps;
    for (int64_t& gap : gaps) --gap;
    const Value places =
        pad(full(op.builder(), {DType::Bool, box_->sizes}, true), false, none, none, gaps);
    update = select(places, pad(update, 0, none, none, gaps),
                    dynamic_slice(boxed, starts(op, *box_), box_->extents()));
  }
  return reshape(ops::write_box(op, boxed, update, starts(op, *box_)), base_.dims);
}

}  // namespace torch_tpu::trace
