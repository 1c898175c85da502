#include "ops/composition.h"

#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

Operation made_of(std::string name, const Part& first, const Part& second) {
  Operation operation{.name = std::move(name)};
  for (const Part& part : {first, second}) {
    operation.arguments.push_back({.text = part->digest.hex()});
    operation.operands.insert(operation.operands.end(), part->operands.begin(),
                              part->operands.end());
    operation.scalar_count += part->scalar_count;
    operation.weight += part->weight;
  }
  return operation;
}

// Lowers one part, on the operands and scalars from these places. The last result is 0, or else
// says which of `faults` its checks have found, since no other value can leave a region.
Values lower_op(const Op& op, const Operation& part, size_t operand, size_t scalar,
                const Values& carried, std::vector<Error>& faults) {
  Values operands = carried;
  while (operands.size() < part.operands.size())
    operands.push_back(op.tensor(operand + operands.size()));
  Translation& translation = op.translation();
  const size_t checks = translation.faults().size();
  Values results =
      Op(part, translation, operands, op.scalars().subspan(scalar, part.scalar_count)).lower();
  results.push_back(translation.withdraw_checks(checks, faults));
  op.builder().set_location(op.operation().name);
  return results;
}

Values checked(const Op& op, Values results, const std::vector<Error>& faults) {
  for (size_t i = 0; i < faults.size(); ++i)
    op.translation().check(ne(results.back(), i + 1), faults[i]);
  results.pop_back();
  return results;
}

}  // namespace

Operation branch(const Part& if_true, const Part& if_false) {
  Operation operation = made_of("higher_order::cond", if_true, if_false);
  operation.operands.insert(operation.operands.begin(), {DType::Bool, {}});
  operation.lower = [if_true, if_false](Op& op) {
    std::vector<Error> faults;
    const Values results = conditional(
        op.tensor(0), [&] { return lower_op(op, *if_true, 1, 0, {}, faults); },
        [&] {
          return lower_op(op, *if_false, 1 + if_true->operands.size(), if_true->scalar_count, {},
                          faults);
        });
    return checked(op, results, faults);
  };
  return operation;
}

Operation loop(const Part& condition, const Part& body) {
  Operation operation = made_of("higher_order::while_loop", condition, body);
  operation.lower = [condition, body](Op& op) {
    std::vector<Error> faults;
    // The state ends with the condition and the first fault, at which the loop stops.
    const auto with_test = [&](Values carried, Value fault) {
      const Values test = lower_op(op, *condition, 0, 0, carried, faults);
      carried.insert(carried.end(), {test[0], select(eq(fault, 0), test[1], fault)});
      return carried;
    };
    Values first;
    while (first.size() < body->results.size()) first.push_back(op.tensor(first.size()));
    Values last = while_loop(
        with_test(first, constant(op.builder(), DType::I32, 0)),
        [](const Values& state) { return state.end()[-2] & eq(state.back(), 0); },
        [&](const Values& state) {
          const Values next =
              lower_op(op, *body, condition->operands.size(), condition->scalar_count,
                       {state.begin(), state.end() - 2}, faults);
          return with_test({next.begin(), next.end() - 1}, next.back());
        });
    last.erase(last.end() - 2);
    return checked(op, last, faults);
  };
  return operation;
}

Operation call(Module module) {
  Operation operation{
      .name = module.name, .arguments = {{.text = module.entry}}, .operands = module.operands};
  operation.lower = [module = std::move(module)](Op& op) {
    const bool mosaic = op.target().runs_mosaic;
    require(!mosaic || module.mosaic_error.empty(), module.name,
            " cannot be lowered for a TPU: ", module.mosaic_error);
    op.builder().add_functions(mosaic && !module.with_mosaic.empty() ? module.with_mosaic
                                                                     : module.functions);
    Instruction call{.op = "func.call", .attributes = "callee = @" + module.entry};
    for (size_t i = 0; i < module.operands.size(); ++i) call.operands.push_back(op.tensor(i));
    return op.builder().emit(std::move(call), module.results);
  };
  return operation;
}

}  // namespace torch_tpu::ops
