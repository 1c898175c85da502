#include "hlo/subarray.h"

#include <algorithm>
#include <map>

namespace torch_tpu::hlo {
namespace {

using Axis = Subarray::Axis;

Dims long_axes(const Dims& dims) {
  Dims axes;
  for (int64_t axis = 0; axis < std::ssize(dims); ++axis) {
    if (dims[axis] > 1) axes.push_back(axis);
  }
  return axes;
}

std::optional<Subarray> of_slice(const Instruction& slice) {
  Subarray box{.source = slice.operands[0]};
  for (int64_t axis = 0; axis < box.source.rank(); ++axis) {
    const int64_t length = box.source.size(axis), size = slice.results[0].size(axis);
    if (size == 0 || index_type(length) != DType::I32) return std::nullopt;
    const Value start = slice.operands[1 + axis];
    box.axes.push_back(
        {length, size, size < length ? convert(start, DType::I32) : Value{}, size > 1 ? axis : -1});
  }
  return box;
}

// What stands for the axes at the places `from`, once they have become those `to` of `dims`. All
// but the first must be whole, and neighbours in the larger array.
std::optional<std::vector<Axis>> regrouped(const Subarray& box, const Dims& from, const Dims& to,
                                           const Dims& dims) {
  const Axis* first = box.at(from.front());
  Dims places;
  int64_t inner = 1;
  for (const Axis* axis = first; axis <= box.at(from.back()); ++axis) {
    if (axis->length > 1) places.push_back(axis->place);
    if (axis != first) inner *= axis->length;
    if (axis->start && (axis != first || to.size() > 1)) return std::nullopt;
  }
  if (places != from || index_type(first->length * inner) != DType::I32) return std::nullopt;
  if (first->start) {
    const Value start = inner == 1 ? first->start : first->start * inner;
    return std::vector<Axis>{{first->length * inner, first->size * inner, start, to[0]}};
  }
  std::vector<Axis> axes;
  for (int64_t place : to) axes.push_back({dims[place], dims[place], {}, place});
  return axes;
}

std::optional<Subarray> reshaped(const Subarray& box, const Dims& before, const Dims& after) {
  const Dims old_places = long_axes(before), new_places = long_axes(after);
  std::map<const Axis*, std::pair<const Axis*, std::vector<Axis>>> groups;  // first: last, new
  for (size_t i = 0, k = 0; i < old_places.size();) {
    Dims from{old_places[i++]}, to{new_places[k++]};
    while (const int64_t more = product(take(before, from)) - product(take(after, to)))
      more < 0 ? from.push_back(old_places[i++]) : to.push_back(new_places[k++]);
    auto axes = regrouped(box, from, to, after);
    if (!axes) return std::nullopt;
    groups[box.at(from.front())] = {box.at(from.back()), std::move(*axes)};
  }
  Subarray result{.source = box.source};
  for (const Axis* axis = box.axes.data(); axis != box.axes.data() + box.axes.size(); ++axis) {
    if (const auto group = groups.find(axis); group != groups.end()) {
      std::ranges::copy(group->second.second, std::back_inserter(result.axes));
      axis = group->second.first;
    } else {
      result.axes.push_back(*axis);
    }
  }
  return result;
}

}  // namespace

std::optional<Subarray> Subarray::of(Value x) {
  std::vector<const Instruction*> steps;
  const Instruction* maker = x.builder().maker(x);
  while (maker != nullptr &&
         (maker->op == "stablehlo.reshape" || maker->op == "stablehlo.transpose")) {
    steps.push_back(maker);
    maker = x.builder().maker(maker->operands[0]);
  }
  if (maker == nullptr || maker->op != "stablehlo.dynamic_slice") return std::nullopt;
  std::optional<Subarray> box = of_slice(*maker);
  for (; box && !steps.empty(); steps.pop_back()) {
    const Instruction& step = *steps.back();
    if (step.op == "stablehlo.reshape") {
      box = reshaped(*box, step.operands[0].dims(), step.results[0].dims());
      continue;
    }
    for (Axis& axis : box->axes) {
      if (axis.place >= 0) axis.place = inverse(step.axes)[axis.place];
    }
  }
  return box;
}

Value Subarray::whole() const {
  Dims dims;
  for (const Axis& axis : axes) dims.push_back(axis.length);
  return reshape(source, dims);
}

const Axis* Subarray::at(int64_t place) const {
  const auto found = std::ranges::find(axes, place, &Axis::place);
  return found == axes.end() ? nullptr : &*found;
}

Value without_reshapes(Value x) {
  while (const Instruction* step = x.builder().made_by(x, "stablehlo.reshape"))
    x = step->operands[0];
  return x;
}

}  // namespace torch_tpu::hlo
