#include "ops/kernels.h"

#include "ops/random/draws.h"

namespace torch_tpu::ops {

Values call_kernel(std::string_view kind, std::string_view settings,
                   const std::vector<KernelOperand>& operands,
                   const std::vector<KernelArray>& results) {
  Instruction call{.op = kKernelCall, .attributes = str(kind, '\n', settings)};
  for (const auto& [value, paddable] : operands) {
    call.operands.push_back(value);
    call.lists.push_back(paddable);
  }
  std::vector<Type> types;
  for (const auto& [type, paddable] : results) {
    types.push_back(type);
    call.lists.push_back(paddable);
  }
  return operands.at(0).value.builder().emit(std::move(call), std::move(types));
}

std::string kernel_kind(const Instruction& call) {
  return call.attributes.substr(0, call.attributes.find('\n'));
}

std::string kernel_dtype_obstacle(DType dtype) {
  return dtype == DType::BF16 || dtype == DType::F32 ? "" : str("it takes no ", dtype);
}

std::string kernel_precision(Precision precision) {
  return str(R"("precision": ")", precision == Precision::Default ? "default" : "highest", '"');
}

std::map<std::string, Trial, std::less<>>& kernel_trials() {
  static auto& trials = *new std::map<std::string, Trial, std::less<>>;
  return trials;
}

Value trial_input(Builder& builder, const Dims& dims, int seed) {
  const Value word = constant(builder, DType::U32, seed);
  return convert(2 * uniform({word, word}, {DType::F32, dims}) - 1, DType::BF16);
}

Value all_close(const Values& actual, const Values& expected) {
  constexpr double kTolerance = 1.0 / 32;  // of the largest element: eight roundings to bfloat16
  Value close = constant(actual.at(0).builder(), DType::Bool, true);
  for (size_t i = 0; i < actual.size(); ++i) {
    const Value wanted = flatten(widen(expected[i]));
    const Value bound = kTolerance * reduce_max(abs(wanted), {0});
    close = close & ~any(~(abs(flatten(widen(actual[i])) - wanted) <= bound), {0});
  }
  return close;
}

}  // namespace torch_tpu::ops
