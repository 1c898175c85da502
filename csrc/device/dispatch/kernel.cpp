#include "device/dispatch/kernel.h"

#include "device/dispatch/fallback.h"
#include "device/dispatch/overlap.h"
#include "device/dispatch/signature.h"
#include "device/generator.h"
#include "execution/recorder.h"

namespace torch_tpu::device {
namespace {

// The checks that depend on the numbers' values, which are not part of a signature.
void check_scalars(const Call& call, const ops::Operation& operation) {
  for (const ops::ScalarUse& use : operation.scalar_uses) {
    require(!call.must_fit[use.index] || call.scalars[use.index].value.fits(use.dtype),
            "value cannot be converted to type ", use.dtype, " without overflow");
  }
  if (operation.guards.empty()) return;
  std::vector<ops::Number> numbers;
  for (const trace::Scalar& scalar : call.scalars) numbers.push_back(scalar.value);
  for (const ops::Guard& guard : operation.guards) guard(numbers);
}

void add_key(Call& call, const Binding& binding, Arguments arguments) {
  const auto key =
      draw_key(binding.generator < 0 ? std::nullopt
                                     : arguments[binding.generator].toOptional<at::Generator>(),
               call.device);
  std::ranges::copy(key, call.scalars.end() - key.size());
}

}  // namespace

Kernel::Kernel(std::shared_ptr<const Binding> binding, c10::OperatorHandle op, Form form)
    : binding_(std::move(binding)),
      op_(std::move(op)),
      form_(form),
      outputs_(op_.schema(), *binding_, form_ == Form::InPlace) {}

void Kernel::record(torch::jit::Stack& stack, uint64_t shared) const {
  const Binding& binding = *binding_;
  const c10::FunctionSchema& schema = op_.schema();
  const size_t first = stack.size() - schema.arguments().size();
  const std::span<c10::IValue> arguments(&stack[first], binding.slots.size());
  const size_t first_output = form_ == Form::Out ? first + arguments.size() : first;
  if (form_ != Form::Functional && binding.dtype >= 0 && arguments[binding.dtype].isNone()) {
    arguments[binding.dtype] = stack[first_output].toTensor().scalar_type();
  }

  Call call(binding, arguments);
  const std::shared_ptr<const Signature> signature = signature_of(binding, call, arguments);
  if (!signature->operation) {
    run_declined(op_, &stack, signature->refusal);
    return;
  }
  const ops::Operation& operation = *signature->operation;
  check_scalars(call, operation);
  if (!call.scalars.empty()) call.scalars[0].shared = shared;
  if (binding.random >= 0) add_key(call, binding, arguments);

  c10::SmallVector<at::Tensor, 3> outputs;
  for (const Layout& layout : signature->results) {
    if (form_ == Form::Functional) {
      outputs.push_back(layout.allocate(call.device));
    } else {
      outputs.push_back(stack[first_output + outputs.size()].toTensor());
      call.check_device(outputs.back());
      outputs_.prepare(outputs.back(), layout, arguments);
    }
  }
  SmallVector<trace::View, 3> results;
  for (const at::Tensor& output : outputs) results.push_back(view_of(output));
  for (uint32_t parameter : operation.updated) {
    results.push_back(call.operands[operation.arguments[parameter].index]);
  }
  if (std::ranges::any_of(results, &trace::View::numel)) {
    execution::record(signature->operation, call.operands, call.scalars, results, call.origin);
  }

  stack.resize(first);
  auto* output = outputs.begin();
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    if (operation.present[i]) {
      stack.emplace_back(std::move(*output++));
    } else if (schema.returns()[i].type()->kind() == c10::TypeKind::TensorType) {
      stack.emplace_back(at::Tensor());
    } else {
      stack.emplace_back(0);
    }
  }
}

void Kernel::run(torch::jit::Stack& stack, uint64_t shared) const {
  if (form_ == Form::Out && skip_while_inferring(op_, stack)) return;
  if (form_ == Form::InPlace && write_to_expanded(op_.schema(), stack)) return;
  if (binding_->is_convolution && trace_convolution(stack)) return;
  if (binding_->takes_indices && prepare_indices(op_, stack)) return;
  if (binding_->is_cat) join_chunks(std::span(stack).last(op_.schema().arguments().size()));
  translated([&] { record(stack, shared); });
}

}  // namespace torch_tpu::device
