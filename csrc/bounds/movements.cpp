// The rewriter's rules for instructions that move elements.
#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "bounds/rewriter.h"
#include "ops/common.h"

namespace torch_tpu::bounds {
namespace {

hlo::Addressing addressing_of(const Instruction& instruction) {
  const std::vector<Dims>& lists = instruction.lists;
  return {lists[0], lists[1], lists[2], lists[3]};
}

// Removes the inner end that both have, and returns it.
Layout take_common_end(Layout& a, Layout& b) {
  Layout common;
  while (!a.empty() && !b.empty() && a.back().quantity == b.back().quantity) {
    const Factor factor{a.back().quantity, std::gcd(a.back().size, b.back().size)};
    if (factor.size == 1) break;
    common.push_back(factor);
    for (Layout* each : {&a, &b}) {
      if (each->back() == factor) {
        each->pop_back();
      } else {
        each->back().size /= factor.size;
      }
    }
  }
  return common;
}

}  // namespace

// It is free where both sides have the same factors. Otherwise the part that differs is gathered.
Values Rewriter::reshape(const Instruction& instruction) {
  const hlo::Type type = padded_type(instruction.results[0]);
  if (type.numel() == 0) return {full(translation_.builder(), type, 0)};
  const auto factors = [&](Value exact) {
    Layout all;
    for (int64_t axis = 0; axis < exact.rank(); ++axis) extend(all, layout(exact, axis));
    return all;
  };
  Layout from = factors(instruction.operands[0]);
  Layout to = factors(instruction.results[0]);
  Value x = operands(instruction)[0];
  if (from != to) {
    const int64_t inner = axes_.bound(take_common_end(from, to));
    std::ranges::reverse(from);
    std::ranges::reverse(to);
    const int64_t outer = axes_.bound(take_common_end(from, to));
    std::ranges::reverse(from);
    std::ranges::reverse(to);
    x = axes_.take(hlo::reshape(x, {outer, axes_.bound(from), inner}), 1, from, 0, 1, to);
  }
  return {hlo::reshape(x, type.dims)};
}

Values Rewriter::slice(const Instruction& instruction) {
  Value x = operands(instruction)[0];
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Layout& from = layout(instruction.operands[0], axis);
    const Layout& to = layout(instruction.results[0], axis);
    if (from == to) continue;
    x = axes_.take(x, axis, from, amount(instruction, axis), amount(instruction, x.rank() + axis),
                   to);
  }
  return {x};
}

// As XLA moves a start, so that the part lies within the whole.
Value Rewriter::clamped_start(Value start, const Layout& whole, const Layout& part) const {
  const Value last = convert(axes_.length(whole) - axes_.length(part), start.dtype());
  return convert(clamp(0, start, last), DType::I32);
}

Values Rewriter::dynamic_slice(const Instruction& instruction) {
  const Values given = operands(instruction);
  Value x = given[0];
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Layout& from = layout(instruction.operands[0], axis);
    const Layout& to = layout(instruction.results[0], axis);
    if (from != to) x = axes_.take(x, axis, from, clamped_start(given[1 + axis], from, to), 1, to);
  }
  return {x};
}

Values Rewriter::dynamic_update_slice(const Instruction& instruction) {
  const Values given = operands(instruction);
  Value x = given[0];
  Value update = given[1];
  Values starts(x.rank(), hlo::constant(x.builder(), DType::I32, 0));
  Dims partial;
  Value kept;  // the update's padding, under which the old elements stay
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Layout& whole = layout(instruction.operands[0], axis);
    const Layout& part = layout(instruction.operands[1], axis);
    if (whole == part) continue;
    partial.push_back(axis);
    starts[axis] = clamped_start(given[2 + axis], whole, part);
    x = axes_.compact(x, axis, whole);
    update = axes_.compact(update, axis, part);
    if (is_fixed(part)) continue;
    x = resize_axis(x, axis, x.size(axis) + update.size(axis));
    const Value past = iota_like(update, axis) >= axes_.length(part);
    kept = kept ? kept | past : past;
  }
  if (kept) update = select(kept, hlo::dynamic_slice(x, starts, update.dims()), update);
  return {spread(hlo::dynamic_update_slice(x, update, starts), partial, instruction.results[0])};
}

// Each part is written over the padding of the one before.
Values Rewriter::concatenate(const Instruction& instruction) {
  const int64_t axis = instruction.axes[0];
  const Layout& joined = layout(instruction.results[0], axis);
  const auto part = [&](size_t i) { return layout(instruction.operands[i], axis); };
  Values parts = operands(instruction);
  size_t first_bounded = parts.size() - 1;
  int64_t room = 0;
  for (size_t i = parts.size(); i-- > 0;) {
    parts[i] = axes_.compact(parts[i], axis, part(i));
    if (is_fixed(part(i))) continue;
    if (!is_fixed(part(first_bounded)) && first_bounded != i) {
      room = std::max(room, parts[first_bounded].size(axis));
    }
    first_bounded = i;
  }
  const auto rest = parts.begin() + static_cast<ptrdiff_t>(first_bounded) + 1;
  Value x =
      resize_axis(hlo::concatenate({parts.begin(), rest}, axis), axis, axes_.bound(joined) + room);
  Value end = axes_.length(part(0));
  for (size_t i = 1; i < parts.size(); ++i) {
    if (i > first_bounded) x = dynamic_update_slice_in_dim(x, parts[i], axis, end);
    end = end + axes_.length(part(i));
  }
  return {axes_.spread(x, axis, joined)};
}

Values Rewriter::pad(const Instruction& instruction) {
  const Values given = operands(instruction);
  Value x = given[0];
  const Value fill = given[1];
  const int64_t rank = x.rank();
  for (int64_t axis = 0; axis < rank; ++axis) {
    const Layout& from = layout(instruction.operands[0], axis);
    const Layout& to = layout(instruction.results[0], axis);
    const Term low = amount(instruction, axis);
    Dims gaps(rank);
    gaps[axis] = fixed_amount(instruction, (2 * rank) + axis);
    if (from == to && low.integer == 0 && gaps[axis] == 0) continue;
    x = axes_.compact(x, axis, from);
    if (!is_fixed(from)) x = select(iota_like(x, axis) < axes_.length(from), x, fill);
    x = hlo::pad(x, fill, Dims(rank), Dims(rank), gaps);
    const int64_t size = axes_.bound(to);
    if (low.integer) {
      const int64_t before = std::max<int64_t>(*low.integer, 0);
      const int64_t start = before - *low.integer;
      x = pad_in_dim(x, fill, axis, before,
                     std::max<int64_t>(start + size - before - x.size(axis), 0));
      x = slice_in_dim(x, axis, start, start + size);
    } else {
      x = dynamic_slice_in_dim(pad_in_dim(x, fill, axis, size, size), axis, size - low.value, size);
    }
    x = axes_.spread(x, axis, to);
  }
  return {x};
}

Values Rewriter::reverse(const Instruction& instruction) {
  Value x = operands(instruction)[0];
  for (int64_t axis : instruction.axes) {
    const Layout& along = layout(instruction.operands[0], axis);
    if (is_fixed(along)) {
      x = hlo::reverse(x, {axis});
    } else if (is_compact(along)) {
      x = axes_.take(hlo::reverse(x, {axis}), axis, along, x.size(axis) - axes_.length(along), 1,
                     along);
    } else {
      x = axes_.take(x, axis, along, axes_.length(along) - 1,
                     hlo::constant(x.builder(), DType::I32, -1), along);
    }
  }
  return {x};
}

// The places that a gather's or scatter's indices name. One that is out of range is clamped, or
// else stays out of range.
Value Rewriter::coordinates(const Instruction& instruction, bool clamp) const {
  const Value indices = operands(instruction)[1];
  require(indices.dtype() == DType::I32 || indices.dtype() == DType::I64, "narrow indices");
  const int64_t last = indices.rank() - 1;
  Values columns;
  for (int64_t axis : addressing_of(instruction).indexed) {
    const Layout& along = layout(instruction.operands[0], axis);
    Value at = slice_in_dim(indices, last, std::ssize(columns), std::ssize(columns) + 1);
    if (!is_fixed(along)) {
      const Value inside = hlo::clamp(0, at, convert(axes_.length(along) - 1, at.dtype()));
      const Value place = axes_.places(along, inside);
      at = clamp ? place : select(eq(inside, at), place, -1);
    }
    columns.push_back(at);
  }
  return hlo::concatenate(columns, last);
}

Values Rewriter::gather(const Instruction& instruction) {
  return {hlo::gather(operands(instruction)[0], coordinates(instruction, true),
                      addressing_of(instruction))};
}

Values Rewriter::scatter(const Instruction& instruction) {
  Values given = operands(instruction);
  given[1] = coordinates(instruction, false);
  for (int64_t axis = 0; axis + 1 < given[1].rank(); ++axis) {
    given[1] = axes_.fill_padding(given[1], axis, layout(instruction.operands[1], axis), -1);
  }
  return copy(instruction, given);
}

}  // namespace torch_tpu::bounds
