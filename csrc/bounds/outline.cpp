#include "bounds/outline.h"

#include <algorithm>

namespace torch_tpu::bounds {

Outline::Outline(const hlo::Builder& builder, const Values& results)
    : builder_(builder),
      function_(builder.function(results)),
      needed_(builder.needed(results)),
      places_(builder.value_count()),
      ordinals_(builder.value_count()) {
  take(function_);
}

void Outline::define(Value value) {
  const hlo::Type& type = value.type();
  places_[value.id()] = numbers_.size();
  ordinals_[value.id()] = defined_++;
  structure_.add(static_cast<uint64_t>(type.dtype) | type.dims.size() << 8);
  for (int64_t size : type.dims) {
    structure_.add(std::min<int64_t>(size, 2));
    sizes_.add(size);
    numbers_.push_back(size);
  }
}

void Outline::use(const Values& values) {
  structure_.add(values.size());
  for (Value value : values) structure_.add(ordinals_[value.id()]);
}

void Outline::take(const hlo::Region& region) {
  for (Value argument : region.arguments) define(argument);
  for (const Instruction* instruction : region.body) {
    if (!needs(*instruction)) continue;
    structure_.add(instruction->op);
    use(instruction->operands);
    if (!instruction->entries.empty()) {
      numbers_.push_back(static_cast<int64_t>(Digest().add(instruction->entries).high));
      sizes_.add(numbers_.back());
    } else if (instruction->amounts.empty()) {
      structure_.add(instruction->attributes);
    }
    for (const Dims& list : instruction->lists) structure_.add(list);
    for (const hlo::Region& inner : instruction->regions) take(inner);
    numbers_.insert(numbers_.end(), instruction->amounts.begin(), instruction->amounts.end());
    for (Value result : instruction->results) define(result);
  }
  use(region.results);
}

void Outline::for_each(const std::function<void(const Instruction&)>& visit) const {
  const std::function<void(const hlo::Region&)> walk = [&](const hlo::Region& region) {
    for (const Instruction* instruction : region.body) {
      if (!needs(*instruction)) continue;
      visit(*instruction);
      std::ranges::for_each(instruction->regions, walk);
    }
  };
  walk(function_);
}

}  // namespace torch_tpu::bounds
