#include "device/dispatch/foreach.h"

#include <atomic>

namespace torch_tpu::device {

std::optional<ForeachKernel> ForeachKernel::match(const c10::FunctionSchema& schema,
                                                  const Kernel& element) {
  ForeachKernel kernel(element);
  const auto& given = schema.arguments();
  size_t next = 0;
  int numbers = 0;
  bool listed_numbers = false;
  for (const c10::Argument& wanted : element.op().schema().arguments()) {
    Source source;
    if (next < given.size()) {
      const auto list = given[next].real_type()->cast<c10::ListType>();
      const c10::TypePtr type = list ? list->getElementType() : given[next].real_type();
      if (*type == *wanted.real_type()) source = {static_cast<int>(next++), list != nullptr};
      if (source.argument >= 0 && type->kind() == c10::TypeKind::NumberType) {
        ++numbers;
        listed_numbers |= source.listed;
      }
      // A lone tensor may hold every element's number, as in _foreach_addcmul.Tensor.
      if (source.argument >= 0 && !list && type->kind() == c10::TypeKind::TensorType)
        return std::nullopt;
    }
    if (source.argument < 0 && !wanted.default_value()) return std::nullopt;
    kernel.sources_.push_back(source);
  }
  if (next < given.size()) return std::nullopt;
  kernel.one_number_ = numbers == 1 && !listed_numbers;
  return kernel;
}

void ForeachKernel::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                               torch::jit::Stack* stack) const {
  const Arguments arguments = std::span(*stack).last(op.schema().arguments().size());
  std::optional<size_t> count;
  bool all_on_device = true;
  for (const Source& source : sources_) {
    if (!source.listed) continue;
    const auto items = arguments[source.argument].toListRef();
    TORCH_CHECK(!items.empty(), "Tensor list must have at least one tensor.");
    TORCH_CHECK(items.size() == count.value_or(items.size()),
                "Tensor lists must have the same number of tensors, got ", count.value_or(0),
                " and ", items.size());
    count = items.size();
    for (const c10::IValue& item : items)
      all_on_device &= !item.isTensor() || on_device(item.toTensor());
  }
  if (!all_on_device) {
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
    return;
  }

  static std::atomic<uint64_t> calls = 0;
  const uint64_t shared = one_number_ ? ++calls : 0;
  const bool in_place = element_.form() == Kernel::Form::InPlace;
  const auto& wanted = element_.op().schema().arguments();
  c10::List<at::Tensor> results;
  torch::jit::Stack inner;
  for (size_t i = 0; i < count; ++i) {
    inner.clear();
    for (size_t j = 0; j < sources_.size(); ++j) {
      const Source& source = sources_[j];
      if (source.argument < 0) {
        inner.push_back(wanted[j].default_value().value_or(c10::IValue()));
      } else {
        const c10::IValue& value = arguments[source.argument];
        inner.push_back(source.listed ? value.toListRef()[i] : value);
      }
    }
    element_.run(inner, shared);
    if (!in_place) {
      results.push_back(std::move(inner.back()).toTensor());
    } else if (const at::Tensor& written = inner.back().toTensor(); !written.is_inference()) {
      written.unsafeGetTensorImpl()->bump_version();  // autograd leaves this to a _foreach_ kernel
    }
  }
  stack->resize(stack->size() - arguments.size());
  if (!in_place) stack->emplace_back(std::move(results));
}

}  // namespace torch_tpu::device
