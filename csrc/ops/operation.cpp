#include "ops/operation.h"

#include <bit>

#include "ops/translation.h"

namespace torch_tpu::ops {
namespace {

void add(Digest& digest, const hlo::Type& type) {
  digest.add(static_cast<uint64_t>(type.dtype)).add(type.dims);
}

void add(Digest& digest, const Argument& argument) {
  digest.add(static_cast<uint64_t>(argument.kind)).add(argument.index);
  add(digest, argument.type);
  const Number& number = argument.number;
  digest.add(static_cast<uint64_t>(number.kind)).add(number.integer);
  digest.add(std::bit_cast<uint64_t>(number.real)).add(std::bit_cast<uint64_t>(number.imag));
  digest.add(argument.ints).add(argument.text).add(argument.items.size());
  for (const Argument& item : argument.items) add(digest, item);
}

}  // namespace

hlo::Dims Operation::sizes() const {
  hlo::Dims all;
  for (const auto* types : {&operands, &results}) {
    for (const hlo::Type& type : *types) all.insert(all.end(), type.dims.begin(), type.dims.end());
  }
  return all;
}

void Operation::complete(const Target& target) {
  Translation scratch(target);
  hlo::Values tensors;
  for (const hlo::Type& type : operands) tensors.push_back(scratch.builder().parameter(type));
  std::vector<uint32_t> scalars(scalar_count);
  for (uint32_t i = 0; i < scalar_count; ++i) scalars[i] = i;

  Op op(*this, scratch, tensors, scalars);
  for (hlo::Value value : op.lower()) {
    present.push_back(static_cast<bool>(value));
    if (value) results.push_back(value.type());
  }
  updated = op.updated();
  present.resize(present.size() - updated.size());
  guards = op.guards();
  scalar_uses = scratch.packing().uses();
  has_checks = !scratch.faults().empty();

  digest.add(name).add(static_cast<uint64_t>(common));
  for (const Argument& argument : arguments) add(digest, argument);
  Digest unsized = Digest().add(name).add(scalar_count);
  for (const auto* types : {&operands, &results}) {
    digest.add(types->size());
    for (const hlo::Type& type : *types) {
      add(digest, type);
      unsized.add(static_cast<uint64_t>(type.dtype)).add(type.rank());
    }
  }
  shapeless_hash = unsized.high;
}

}  // namespace torch_tpu::ops
