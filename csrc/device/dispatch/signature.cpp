#include "device/dispatch/signature.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/native/TypeProperties.h>
#include <c10/util/ScopeExit.h>

#include "base/memo.h"
#include "base/policy.h"
#include "device/dispatch/fallback.h"
#include "runtime/runtime.h"

namespace torch_tpu::device {
namespace {

thread_local const std::string* inferring = nullptr;

// A structured op's functional form runs its shape function, allocates, and calls its out= form.
std::vector<Layout> structured_layouts(const c10::OperatorHandle& op, Arguments arguments) {
  torch::jit::Stack stack(arguments.begin(), arguments.end());
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(inferring, &op.schema().name())] { inferring = outer; });
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional, stack);
  std::vector<Layout> layouts;
  for (const c10::IValue& result : stack) layouts.emplace_back(result.toTensor());
  return layouts;
}

void describe_promotion(const Binding& binding, Arguments arguments, ops::Operation& operation) {
  at::native::ResultTypeState state;
  bool any = false;
  for (size_t i = 0; i < binding.slots.size(); ++i) {
    const c10::IValue& value = arguments[i];
    if (binding.slots[i].param != ops::Param::Operand) continue;
    if (value.isTensor() && value.toTensor().defined()) {
      state = at::native::update_result_type_state(value.toTensor(), state);
      operation.has_boolean_operand |= value.toTensor().scalar_type() == at::kBool;
      any = true;
    } else if (value.isScalar() && binding.slots[i].promotes) {
      state = at::native::update_result_type_state(value.toScalar(), state);
      operation.has_boolean_operand |= value.isBool();
    }
  }
  if (any) operation.common = to_dtype(at::native::result_type(state));
}

void hint_at_precision(const Binding& binding, const Call& call, const ops::Operation& operation) {
  if (binding.precision < 0 || call.chosen_precision ||
      operation.operands[0].dtype != hlo::DType::F32 ||
      !runtime::Runtime::get().target().precision_costs) {
    return;
  }
  const auto level =
      static_cast<hlo::Precision>(operation.arguments[binding.precision].number.integer);
  if (level == hlo::Precision::Highest) {
    TORCH_WARN_ONCE(
        "torch_tpu: at PyTorch's default precision, a float32 matmul or convolution takes a TPU "
        "six bfloat16 passes. torch.set_float32_matmul_precision('high') takes three, and "
        "'medium' one.");
  }
}

Signature infer(const Binding& binding, Arguments arguments) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  auto operation = std::make_shared<ops::Operation>();
  const Call call(binding, arguments, operation.get());
  operation->name = c10::toString(binding.op.operator_name());
  operation->lower = binding.lowering.lower;
  operation->default_float = to_dtype(c10::get_default_dtype_as_scalartype());

  Signature signature;
  if (binding.structured) signature.results = structured_layouts(binding.op, arguments);
  for (const Layout& layout : signature.results) {
    operation->expected.push_back(
        {to_dtype(layout.dtype), {layout.sizes.begin(), layout.sizes.end()}});
  }
  describe_promotion(binding, arguments, *operation);
  try {
    operation->complete(runtime::Runtime::get().target());
  } catch (const Error& error) {
    // Only the CPU knows whether this is the user's mistake, and PyTorch's words for it.
    if (cpu_accepts(binding.op, arguments)) return {.refusal = error.what()};
    throw Error(error.kind(), str(operation->name, ": ", error.what()));
  }

  // A few of the CPU's kernels choose other strides than their shape functions do.
  if (!binding.structured || binding.lowering.strides == ops::Strides::Channels) {
    signature.results.clear();
    for (size_t i = 0; i + operation->updated.size() < operation->results.size(); ++i) {
      const hlo::Type& type = operation->results[i];
      signature.results.emplace_back(type.dims,
                                     strides_for(binding.lowering.strides, i, type.dims, arguments),
                                     to_scalar_type(type.dtype));
    }
  }
  hint_at_precision(binding, call, *operation);
  signature.operation = std::move(operation);
  return signature;
}

}  // namespace

std::shared_ptr<const Signature> signature_of(const Binding& binding, const Call& call,
                                              Arguments arguments) {
  thread_local Memo<std::shared_ptr<const Signature>> memo(policy::kSignatures);
  if (const auto* known = memo.find(call.key)) return *known;
  auto signature = std::make_shared<const Signature>(infer(binding, arguments));
  return memo.insert(call.key, std::move(signature));
}

bool is_inferring() { return inferring != nullptr; }

bool skip_while_inferring(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (inferring == nullptr || op.schema().name() != *inferring) return false;
  const auto results = stack.end() - std::ssize(op.schema().returns());
  stack.erase(stack.end() - std::ssize(op.schema().arguments()), results);
  return true;
}

}  // namespace torch_tpu::device
