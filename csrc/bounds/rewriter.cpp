#include "bounds/rewriter.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "hlo/placement.h"
#include "ops/kernels.h"

namespace torch_tpu::bounds {

Type Rewriter::buffer_type(Value exact) const {
  return {exact.dtype(), plan_.padding(outline_, exact, bounds_, bounds_).bounds};
}

Type Rewriter::padded_type(Value exact) const {
  Type type = exact.type();
  for (int64_t axis = 0; axis < type.rank(); ++axis)
    type.dims[axis] = axes_.bound(layout(exact, axis));
  return type;
}

bool Rewriter::varies(Value exact) const {
  return std::ranges::any_of(hlo::range(exact.rank()),
                             [&](int64_t axis) { return !is_fixed(layout(exact, axis)); });
}

bool Rewriter::varies(const Instruction& instruction) const {
  const Variation& variation = plan_.variation();
  if (!instruction.entries.empty() &&
      variation.varies(variation.at(outline_.place_of_table(instruction))))
    return true;
  for (size_t i = 0; i < instruction.amounts.size(); ++i) {
    if (variation.varies(variation.at(outline_.place_of_amount(instruction, i)))) return true;
  }
  const auto test = [&](Value value) { return varies(value); };
  return std::ranges::any_of(instruction.operands, test) ||
         std::ranges::any_of(instruction.results, test);
}

Term Rewriter::amount(const Instruction& instruction, size_t i) const {
  const Quantity quantity = plan_.variation().at(outline_.place_of_amount(instruction, i));
  if (!plan_.variation().varies(quantity)) return instruction.amounts[i];
  return translation_.scalar({static_cast<uint32_t>(quantity), DType::I32});
}

int64_t Rewriter::fixed_amount(const Instruction& instruction, size_t i) const {
  require(!amount(instruction, i).value, instruction.op, " takes only a fixed amount here");
  return instruction.amounts[i];
}

Values Rewriter::operands(const Instruction& instruction) const {
  Values padded;
  for (Value operand : instruction.operands) padded.push_back(values_[operand.id()]);
  return padded;
}

Values Rewriter::run(const Values& parameters) {
  const hlo::Region& function = outline_.function();
  for (const std::string& text : outline_.builder().functions())
    translation_.builder().add_functions(text);
  Values arguments;
  for (size_t i = 0; i < parameters.size(); ++i) {
    arguments.push_back(hlo::reshape(parameters[i], padded_type(function.arguments[i]).dims));
  }
  Values results = inline_region(function, arguments);
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = hlo::reshape(results[i], buffer_type(function.results[i]).dims);
  }
  return results;
}

Values Rewriter::inline_region(const hlo::Region& region, const Values& arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) values_[region.arguments[i].id()] = arguments[i];
  for (const Instruction* instruction : region.body) {
    if (outline_.needs(*instruction)) step(*instruction);
  }
  Values results;
  for (Value result : region.results) results.push_back(values_[result.id()]);
  return results;
}

void Rewriter::step(const Instruction& instruction) {
  hlo::Builder& builder = translation_.builder();
  builder.set_location(outline_.builder().location_of(instruction));
  const bool outer = in_reducer_;
  if (!instruction.regions.empty())
    in_reducer_ = instruction.op != "stablehlo.while" && instruction.op != "stablehlo.if";
  Values results;
  try {
    results = varies(instruction) ? rewrite(instruction) : copy(instruction, operands(instruction));
    for (size_t i = 0; i < results.size(); ++i) {
      require(results[i].type() == padded_type(instruction.results[i]), "the bounds disagree");
    }
  } catch (const Error&) {
    refused_.push_back(instruction.results[0]);
    results.clear();
    for (Value result : instruction.results)
      results.push_back(full(builder, padded_type(result), 0));
  }
  in_reducer_ = outer;
  for (size_t i = 0; i < results.size(); ++i) values_[instruction.results[i].id()] = results[i];
}

Values Rewriter::rewrite(const Instruction& instruction) {
  using Rule = Values (Rewriter::*)(const Instruction&);
  // Those without a rule treat padding as they do elements, and keep the two apart.
  static const std::map<std::string_view, Rule> kRules{
      {"chlo.top_k", &Rewriter::top_k},
      {"stablehlo.broadcast_in_dim", nullptr},
      {"stablehlo.cholesky", &Rewriter::over_batches},
      {"stablehlo.concatenate", &Rewriter::concatenate},
      {"stablehlo.constant", &Rewriter::constant},
      {"stablehlo.convolution", &Rewriter::convolution},
      {"stablehlo.dot_general", &Rewriter::dot_general},
      {"stablehlo.dynamic_slice", &Rewriter::dynamic_slice},
      {"stablehlo.dynamic_update_slice", &Rewriter::dynamic_update_slice},
      {"stablehlo.fft", &Rewriter::over_batches},
      {"stablehlo.gather", &Rewriter::gather},
      {"stablehlo.if", nullptr},
      {"stablehlo.iota", &Rewriter::iota},
      {"stablehlo.optimization_barrier", nullptr},
      {"stablehlo.pad", &Rewriter::pad},
      {"stablehlo.reduce", &Rewriter::reduce},
      {"stablehlo.reduce_window", &Rewriter::reduce_window},
      {"stablehlo.reshape", &Rewriter::reshape},
      {"stablehlo.reverse", &Rewriter::reverse},
      {"stablehlo.scatter", &Rewriter::scatter},
      {"stablehlo.select_and_scatter", &Rewriter::select_and_scatter},
      {"stablehlo.slice", &Rewriter::slice},
      {"stablehlo.sort", &Rewriter::sort},
      {"stablehlo.transpose", nullptr},
      {"stablehlo.triangular_solve", &Rewriter::over_batches},
      {"stablehlo.while", nullptr},
      {ops::kKernelCall, &Rewriter::kernel},
  };
  const auto rule = kRules.find(instruction.op);
  const bool is_plain = instruction.elementwise || is_placement(instruction);
  require(is_plain || rule != kRules.end(), instruction.op, " takes no bounds");
  if (is_plain || rule->second == nullptr) return copy(instruction, operands(instruction));
  return (this->*rule->second)(instruction);
}

Values Rewriter::copy(const Instruction& instruction, Values operands) {
  const auto types = [&](const Values& exact) {
    std::vector<Type> padded;
    for (Value value : exact) padded.push_back(padded_type(value));
    return padded;
  };
  hlo::Builder& builder = translation_.builder();
  Instruction same{.op = instruction.op,
                   .operands = std::move(operands),
                   .attributes = instruction.attributes,
                   .axes = instruction.axes,
                   .lists = instruction.lists,
                   .entries = instruction.entries,
                   .elementwise = instruction.elementwise};
  for (const hlo::Region& region : instruction.regions) {
    same.regions.push_back(builder.region(types(region.arguments), [&](const Values& arguments) {
      return inline_region(region, arguments);
    }));
  }
  builder.set_location(outline_.builder().location_of(instruction));
  return builder.emit(std::move(same), types(instruction.results));
}

// A constant that follows from sizes, such as the count of a mean, becomes a scalar.
Values Rewriter::constant(const Instruction& instruction) {
  if (!instruction.entries.empty()) return table(instruction);
  require(!in_reducer_ && instruction.amounts.size() == 1, "a constant takes no bounds here");
  const DType dtype = instruction.results[0].dtype();
  const auto quantity =
      static_cast<uint32_t>(plan_.variation().at(outline_.place_of_amount(instruction, 0)));
  const DType bits = is_float(dtype) ? hlo::unsigned_of_size(byte_size(dtype)) : dtype;
  return {bitcast_convert(translation_.scalar({quantity, bits}), dtype)};
}

Values Rewriter::table(const Instruction& instruction) {
  const Value exact = instruction.results[0];
  require(!in_reducer_ && byte_size(exact.dtype()) == 4, "a table takes no bounds here");
  size_t first = plan_.variation().quantities();
  for (const Instruction* other : plan_.tables(outline_)) {
    if (other == &instruction) break;
    first += padded_type(other->results[0]).numel();
  }
  const Value words = translation_.words(first, padded_type(exact).numel());
  return {axes_.spread(bitcast_convert(words, exact.dtype()), 0, layout(exact, 0))};
}

Values Rewriter::iota(const Instruction& instruction) {
  const Layout& counted = layout(instruction.results[0], instruction.axes[0]);
  if (is_compact(counted)) return copy(instruction, {});
  const Type type = padded_type(instruction.results[0]);
  return {
      broadcast_in_dim(convert(axes_.positions(counted), type.dtype), type.dims, instruction.axes)};
}

// Factorisations and transforms, of which only the number may vary.
Values Rewriter::over_batches(const Instruction& instruction) {
  const int64_t own_axes = instruction.op == "stablehlo.fft" ? 1 : 2;
  for (const Values* values : {&instruction.operands, &instruction.results}) {
    for (Value value : *values) {
      for (int64_t axis = value.rank() - own_axes; axis < value.rank(); ++axis) {
        require(is_fixed(layout(value, axis)), instruction.op, " takes bounds only on its batch");
      }
    }
  }
  return copy(instruction, operands(instruction));
}

}  // namespace torch_tpu::bounds
