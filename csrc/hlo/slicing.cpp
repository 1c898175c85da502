#include "hlo/slicing.h"

#include <algorithm>

#include "base/policy.h"

namespace torch_tpu::hlo {
namespace {

// For each operand, the span that a result's span runs along. An operand with none is used whole.
using Sources = std::vector<std::optional<Span>>;

// Where `span` lies among `axes`, which stand in the result from `first` on.
std::optional<Span> among(const Dims& axes, int64_t first, Span span) {
  if (span.begin < first || span.end - first > std::ssize(axes)) return std::nullopt;
  return Span::of(take(axes, range(span.begin - first, span.end - first)));
}

std::optional<Sources> dot_sources(const Instruction& dot, Span span) {
  Sources sources(2);
  int64_t first = std::ssize(dot.lists[2]);
  for (size_t side = 0; side < 2; ++side) {
    const Dims free =
        other_axes(dot.operands[side].rank(), concat(dot.lists[side], dot.lists[2 + side]));
    sources[side] = among(free, first, span);
    if (sources[side]) return sources;
    first += std::ssize(free);
  }
  return std::nullopt;
}

std::optional<Sources> gather_sources(const Instruction& gather, Span span) {
  const Dims picks = other_axes(gather.results[0].rank(), gather.lists[1]);
  Dims axes;
  for (int64_t axis : span.axes()) {
    axes.push_back(std::ranges::find(picks, axis) - picks.begin());
    if (!contains(picks, axis) || contains(gather.lists[3], axes.back())) return std::nullopt;
  }
  return Sources{std::nullopt, Span::of(axes)};
}

std::optional<Sources> sources_of(const Instruction& instruction, Span span) {
  const std::string_view op = instruction.op;
  const size_t count = instruction.operands.size();
  if (instruction.elementwise ||
      (op == "stablehlo.concatenate" && !contains(span.axes(), instruction.axes[0]))) {
    return Sources(count, span);
  }
  if (op == "stablehlo.dot_general") return dot_sources(instruction, span);
  if (op == "stablehlo.gather") return gather_sources(instruction, span);
  std::optional<Span> source;
  if (op == "stablehlo.transpose") source = among(instruction.axes, 0, span);
  if (op == "stablehlo.reduce")
    source = among(other_axes(instruction.operands[0].rank(), instruction.axes), 0, span);
  if (!source) return std::nullopt;
  Sources sources(instruction.results.size(), source);
  sources.resize(count);  // a reduction's initial values
  return sources;
}

int64_t extent(const Dims& dims, Span span) { return product(take(dims, span.axes())); }

// The span of `to` that counts the same elements after a reshape.
std::optional<Span> after_reshape(const Dims& from, Span span, const Dims& to) {
  const int64_t before = extent(from, {0, span.begin});
  for (int64_t begin = std::ssize(to) - 1; begin >= 0; --begin) {
    if (extent(to, {0, begin}) != before) continue;
    for (int64_t end = begin + 1; end <= std::ssize(to); ++end) {
      if (extent(to, {begin, end}) == extent(from, span)) return Span{begin, end};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Span> Span::of(const Dims& axes) {
  if (axes.empty() || axes != range(axes[0], axes[0] + std::ssize(axes))) return std::nullopt;
  return Span{axes[0], axes.back() + 1};
}

Values emit_like(const Instruction& instruction, Values operands,
                 const std::vector<Dims>& results) {
  Instruction same = instruction;
  same.operands = std::move(operands);
  same.results.clear();
  std::vector<Type> types;
  for (const Dims& dims : results)
    types.push_back({instruction.results[types.size()].dtype(), dims});
  return instruction.results[0].builder().emit(std::move(same), std::move(types));
}

Dims Slicer::part_dims(Dims dims, Span span) const {
  for (int64_t axis : span.axes()) dims[axis] = axis == span.end - 1 ? size_ : 1;
  return dims;
}

Value Slicer::cut(Value x, Span span) const {
  const int64_t axis = span.end - 1;
  Dims merged = part_dims(x.dims(), span);
  merged[axis] = extent(x.dims(), span);
  x = reshape(x, merged);
  if (start_.integer) return slice_in_dim(x, axis, *start_.integer, *start_.integer + size_);
  const Instruction* outer = x.builder().made_by(x, "stablehlo.dynamic_slice");
  if (outer == nullptr) return dynamic_slice_in_dim(x, axis, start_.value, size_);
  // A loop would be given a copy of the outer slice.
  Values starts(outer->operands.begin() + 1, outer->operands.end());
  const Value first = clamp(0, starts[axis], outer->operands[0].size(axis) - x.size(axis));
  starts[axis] = first + convert(start_.value, first.dtype());
  merged[axis] = size_;
  return dynamic_slice(outer->operands[0], starts, merged);
}

Value Slicer::part(Value x, Span span) {
  if (part_dims(x.dims(), span) == x.dims()) return x;
  Value& made = made_[{x.id(), span.begin, span.end}];
  if (made) return made;
  const Instruction* maker = x.builder().maker(x);
  if (maker != nullptr && depth_ < policy::kLongestSearch && recomputes_(x, span)) {
    ++depth_;
    const Values all = parts(*maker, span);
    --depth_;
    if (!all.empty()) return made = all[x.id() - maker->results[0].id()];
  }
  return made = cut(x, span);
}

// The part of `x` reshaped to `dims`.
Value Slicer::reshaped(Value x, const Dims& dims, Span span) {
  const std::optional<Span> source = after_reshape(dims, span, x.dims());
  return source ? reshape(part(x, *source), part_dims(dims, span)) : cut(reshape(x, dims), span);
}

Value Slicer::broadcast(const Instruction& instruction, Span span) {
  const Value x = instruction.operands[0];
  const Dims& whole = instruction.results[0].dims();
  const Dims dims = part_dims(whole, span);
  Dims own(whole.size(), 1);
  for (int64_t axis = 0; axis < x.rank(); ++axis) own[instruction.axes[axis]] = x.size(axis);
  if (extent(own, span) == 1) return broadcast_in_dim(x, dims, instruction.axes);
  if (extent(own, span) == extent(whole, span) && std::ranges::is_sorted(instruction.axes))
    return broadcast_to(reshaped(x, own, span), dims);
  for (int64_t axis : span.axes()) own[axis] = whole[axis];
  return broadcast_to(cut(broadcast_in_dim(x, own, instruction.axes), span), dims);
}

Values Slicer::parts(const Instruction& instruction, Span span) {
  const Value first = instruction.results[0];
  if (instruction.op == "stablehlo.reshape")
    return {reshaped(instruction.operands[0], first.dims(), span)};
  if (instruction.op == "stablehlo.broadcast_in_dim") return {broadcast(instruction, span)};
  if (instruction.op == "stablehlo.iota") {
    const int64_t axis = instruction.axes[0];
    const Value line = iota(first.builder(), {first.dtype(), {first.size(axis)}}, 0);
    return {broadcast({.operands = {line}, .axes = {axis}, .results = {first}}, span)};
  }
  const std::optional<Sources> sources = sources_of(instruction, span);
  if (!sources) return {};
  Values operands = instruction.operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (const std::optional<Span>& source = (*sources)[i]) operands[i] = part(operands[i], *source);
  }
  return emit_like(instruction, std::move(operands),
                   std::vector(instruction.results.size(), part_dims(first.dims(), span)));
}

}  // namespace torch_tpu::hlo
