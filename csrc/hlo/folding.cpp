#include "hlo/folding.h"

#include <algorithm>
#include <array>

#include "hlo/builder.h"

namespace torch_tpu::hlo {
namespace {

// One operand of these may be all that is left of them.
constexpr std::array kChoices{
    "stablehlo.select", "stablehlo.concatenate", "stablehlo.pad", "stablehlo.dynamic_update_slice",
    "stablehlo.while",  "stablehlo.case",        "stablehlo.if",  "func.call"};

constexpr std::array kKeepSplats{"stablehlo.broadcast_in_dim", "stablehlo.reshape",
                                 "stablehlo.transpose",        "stablehlo.slice",
                                 "stablehlo.reverse",          "stablehlo.reduce"};

bool is_one_of(const Instruction& instruction, const auto& ops) {
  return std::ranges::find(ops, instruction.op) != ops.end();
}

}  // namespace

Folding Folding::of(const Type& type, const Instruction* instruction) {
  if (instruction == nullptr) return {!is_inexact(type.dtype), Source::Argument, Form::Unfolded};
  Folding result{true, Source::Literal, Form::Splat};
  for (Value operand : instruction->operands) {
    const Folding& other = operand.builder().folding(operand);
    result = {result.possible && other.possible, std::max(result.source, other.source),
              std::max(result.form, other.form)};
  }
  result.possible |= !is_inexact(type.dtype) || is_one_of(*instruction, kChoices);
  const bool barrier = instruction->op == "stablehlo.optimization_barrier";
  if (barrier) result.source = Source::Argument;
  if (barrier || instruction->op == "stablehlo.iota") result.form = Form::Unfolded;
  if (result.form == Form::Unfolded) return result;
  if (type.rank() == 0) {
    result.form = Form::Splat;
  } else if (!instruction->elementwise && !is_one_of(*instruction, kKeepSplats)) {
    result.form = Form::Table;
  }
  return result;
}

}  // namespace torch_tpu::hlo
