#include "ops/nested_writes.h"

#include <algorithm>
#include <ranges>

#include "hlo/subarray.h"
#include "ops/common.h"
#include "ops/overwrite.h"

namespace torch_tpu::ops {
namespace {

using Axis = Subarray::Axis;

bool is_same(Value a, Value b) {
  return a.dims() == b.dims() && without_reshapes(a).id() == without_reshapes(b).id();
}

// The instruction behind the reshapes and transposes of `update`, if it writes to that part of `x`.
const Instruction* inner_write(Value x, Value update, const Values& starts) {
  const Builder& builder = x.builder();
  std::vector<const Instruction*> steps;
  const Instruction* write = builder.maker(update);
  while (write != nullptr &&
         (write->op == "stablehlo.reshape" || write->op == "stablehlo.transpose")) {
    steps.push_back(write);
    write = builder.maker(write->operands[0]);
  }
  if (write == nullptr ||
      (write->op != "stablehlo.scatter" && write->op != "stablehlo.dynamic_update_slice"))
    return nullptr;
  // The builder drops a step that undoes the one before, so this leads back to the slice.
  Value before = write->operands[0];
  for (const Instruction* step : steps | std::views::reverse) {
    before = step->op == "stablehlo.reshape" ? reshape(before, step->results[0].dims())
                                             : transpose(before, step->axes);
  }
  const Instruction* read = builder.made_by(before, "stablehlo.dynamic_slice");
  if (read == nullptr || !is_same(read->operands[0], x)) return nullptr;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (update.size(axis) < x.size(axis) && read->operands[1 + axis].id() != starts[axis].id())
      return nullptr;
  }
  return write;
}

// `x` with the axes `order`, and without the others, which have size 1.
Value with_axes(Value x, const Dims& order) {
  return reshape(transpose(x, concat(order, other_axes(x.rank(), order))), take(x.dims(), order));
}

Value nested_update(const Op& op, const Subarray& box, const Instruction& write) {
  const Value update = write.operands[1];
  Values starts;
  Dims order, sizes;
  for (const Axis& axis : box.axes) {
    starts.push_back(axis.start ? axis.start : constant(op.builder(), DType::I32, 0));
    sizes.push_back(axis.place < 0 ? 1 : update.size(axis.place));
    if (axis.place >= 0) order.push_back(axis.place);
    if (sizes.back() == axis.size) continue;
    const Value inner = clamp(0, write.operands[2 + axis.place], axis.size - sizes.back());
    starts.back() = starts.back() + convert(inner, DType::I32);
  }
  return overwrite(op, box.whole(), reshape(with_axes(update, order), sizes), starts);
}

Combiner combiner_of(const Region& region) {
  if (region.body.empty() && region.results[0].id() == region.arguments[1].id()) return replace;
  if (region.body.size() == 1 && region.body[0]->op == "stablehlo.add") return plus;
  return nullptr;
}

std::optional<int64_t> index_of(const Dims& list, int64_t item) {
  const auto found = std::ranges::find(list, item);
  return found == list.end() ? std::nullopt : std::optional(found - list.begin());
}

// Each axis that the updates do not cover whole gets a coordinate.
Value nested_scatter(const Subarray& box, const Instruction& write) {
  const Combiner combine = combiner_of(write.regions[0]);
  if (!combine) return {};
  const Addressing inner{write.lists[0], write.lists[1], write.lists[2], write.lists[3]};
  const Value part = write.operands[0], indices = write.operands[1], updates = write.operands[2];
  const Dims spanned = other_axes(part.rank(), concat(inner.indexed, inner.batching));
  const int64_t picks = indices.rank() - 1;
  Dims counted = other_axes(updates.rank(), inner.window), window;  // among the updates' axes
  Addressing outer;
  for (int64_t i = 0; i < std::ssize(box.axes); ++i) {
    const Axis& axis = box.axes[i];
    const auto span = index_of(spanned, axis.place);
    if (span) (axis.start ? counted : window).push_back(inner.window[*span]);
    if (!span || axis.start) outer.indexed.push_back(i);
  }
  outer.window = range(std::ssize(counted), std::ssize(counted) + std::ssize(window));

  const Type grid{DType::I32, take(updates.dims(), counted)};
  Builder& builder = part.builder();
  Values given;
  Value within = full(builder, {DType::Bool, grid.dims}, true);
  for (int64_t place : inner.indexed) {
    const auto i = std::ssize(given);
    const Value column = with_axes(slice_in_dim(indices, picks, i, i + 1), range(picks));
    const Value each = broadcast_in_dim(column, grid.dims, range(picks));
    within = within & (each >= 0) & (each < part.size(place));
    given.push_back(convert(each, DType::I32));
  }
  Values coordinates;
  int64_t next_counted = picks;
  for (int64_t i : outer.indexed) {
    const Axis& axis = box.axes[i];
    Value at = full(builder, grid, 0);
    if (const auto k = index_of(inner.indexed, axis.place)) {
      at = given[*k];
    } else if (const auto batch = index_of(inner.batching, axis.place)) {
      at = iota(builder, grid, inner.index_batching[*batch]);
    } else if (axis.place >= 0) {
      at = iota(builder, grid, next_counted++);
    }
    coordinates.push_back(as_coordinates(select(within, axis.start ? at + axis.start : at, -1)));
  }
  return scatter(box.whole(), concatenate(coordinates, grid.rank()),
                 with_axes(updates, concat(counted, window)), outer, combine);
}

Value nested_write(const Op& op, Value x, Value update, const Values& starts) {
  const Instruction* write = inner_write(x, update, starts);
  const auto box = write == nullptr ? std::nullopt : Subarray::of(write->operands[0]);
  if (!box) return {};
  return write->op == "stablehlo.scatter" ? nested_scatter(*box, *write)
                                          : nested_update(op, *box, *write);
}

// Annotates an array with the one that it was, the update, and that update's starts.
constexpr const char* kWrittenBox = "written box";

// A compiled graph writes to a view of a view in a copy of the storage, and then copies the outer
// view back. This is that copy, if it differs from `x` only there.
Value written_copy(Value x, Value update, const Values& starts) {
  const Instruction* read = x.builder().made_by(update, "stablehlo.dynamic_slice");
  if (read == nullptr || read->operands[0].dims() != x.dims()) return {};
  const Value copy = read->operands[0];
  const Values facts = x.builder().annotation(without_reshapes(copy), kWrittenBox);
  if (facts.empty() || !is_same(facts[0], x)) return {};
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const uint32_t start = starts[axis].id();
    if (update.size(axis) < x.size(axis) &&
        (read->operands[1 + axis].id() != start || facts[2 + axis].id() != start ||
         facts[1].size(axis) > update.size(axis)))
      return {};
  }
  return copy;
}

}  // namespace

Value write_box(const Op& op, Value x, Value update, const Values& starts) {
  if (update.dims() == x.dims()) return update;
  if (const Value copy = written_copy(x, update, starts)) return copy;
  const Value nested = nested_write(op, x, update, starts);
  const Value written = nested ? nested : overwrite(op, x, update, starts);
  Values facts{x, update};
  facts.insert(facts.end(), starts.begin(), starts.end());
  op.builder().annotate(without_reshapes(written), kWrittenBox, std::move(facts));
  return reshape(written, x.dims());
}

}  // namespace torch_tpu::ops
