#include "ops/translation.h"

#include <algorithm>
#include <numeric>

namespace torch_tpu::ops {

using hlo::DType, hlo::Value;

Value Translation::scalar(ScalarUse use) {
  Value& value = scalars_[{use.index, use.dtype}];
  if (const auto fixed = fixed_.find(use.index); fixed != fixed_.end() && !value) {
    value =
        builder_.in_prologue([&] { return opaque_constant(builder_, fixed->second, use.dtype); });
  }
  if (value) return value;
  if (!words_) words_ = builder_.parameter({DType::U32, {0}});
  value = builder_.in_prologue([&] { return packing_.add(builder_, words_, use); });
  scalar_indices_[value.id()] = use.index;
  return value;
}

Value Translation::words(uint32_t first, int64_t count) {
  if (!words_) words_ = builder_.parameter({DType::U32, {0}});
  return builder_.in_prologue([&] { return packing_.add_words(builder_, words_, first, count); });
}

std::optional<std::pair<uint32_t, Number>> Translation::known_scalar(Value value) const {
  const auto found = scalar_indices_.find(value.id());
  if (found == scalar_indices_.end() || known_scalars.empty()) return std::nullopt;
  const std::optional<Number>& known = known_scalars[found->second];
  return known ? std::optional(std::pair(found->second, *known)) : std::nullopt;
}

bool Translation::takes_kernel(KernelChoice choice) {
  if (!kernel_obstacle) return false;
  if (choice.obstacle.empty()) choice.obstacle = kernel_obstacle(choice.kind);
  ++kernel_choices_[choice];
  return choice.obstacle.empty();
}

void Translation::check(Value holds, Error fault) {
  checks_.push_back(holds);
  faults_.push_back(std::move(fault));
}

Value Translation::flag() {
  Value flag = constant(builder_, DType::I32, 0);
  for (size_t i = checks_.size(); i > 0; --i) flag = select(checks_[i - 1], flag, i);
  return flag;
}

void Translation::share_checks(size_t first) {
  if (mesh.replicas.empty()) return;
  for (Value& holds : std::span(checks_).subspan(first)) {
    const hlo::ReplicaGroups all{hlo::range(std::ssize(mesh.replicas))};
    holds = ne(all_reduce(convert(holds, DType::I32), all, hlo::minimum), 0);
  }
}

Value Translation::withdraw_checks(size_t first, std::vector<Error>& faults) {
  Value flag = constant(builder_, DType::I32, 0);
  for (size_t i = checks_.size(); i > first; --i) {
    flag = select(checks_[i - 1], flag, faults.size() + i - first);
  }
  const auto withdrawn = faults_.begin() + static_cast<ptrdiff_t>(first);
  faults.insert(faults.end(), withdrawn, faults_.end());
  faults_.erase(withdrawn, faults_.end());
  checks_.resize(first);
  return flag;
}

hlo::Values Op::lower() {
  builder().set_location(translation_.scope + operation_.name);
  for (Value tensor : tensors_) builder().mark_as_tensor(tensor);
  hlo::Values values;
  if (!operation_.expected.empty() &&
      std::ranges::none_of(operation_.expected, &hlo::Type::numel)) {
    for (const hlo::Type& type : operation_.expected) values.push_back(full(builder(), type, 0));
    return values;
  }
  values = operation_.lower(*this);
  for (size_t i = 0; i < operation_.expected.size(); ++i) {
    values.at(i) = reshape(convert(values.at(i), result(i).dtype), result(i).dims);
  }
  values.insert(values.end(), updates_.begin(), updates_.end());
  return values;
}

void Op::check(Value holds, Error::Kind kind, std::string_view message) const {
  if (holds.numel() == 0) return;
  const Value all =
      reduce(holds, true, hlo::range(holds.rank()), [](Value a, Value b) { return a & b; });
  translation_.check(all, Error(kind, str(operation_.name, ": ", message)));
}

void Op::update(uint32_t parameter, Value value) {
  const hlo::Type& type = operation_.operands.at(operation_.arguments.at(parameter).index);
  updated_.push_back(parameter);
  updates_.push_back(reshape(convert(value, type.dtype), type.dims));
}

hlo::Values lower_alone(const Operation& operation, Translation& translation) {
  hlo::Values operands;
  for (const hlo::Type& type : operation.operands) {
    operands.push_back(translation.builder().parameter(type));
  }
  std::vector<uint32_t> scalars(operation.scalar_count);
  std::iota(scalars.begin(), scalars.end(), 0);
  hlo::Values results = Op(operation, translation, operands, scalars).lower();
  std::erase_if(results, [](Value result) { return !result; });
  return results;
}

}  // namespace torch_tpu::ops
