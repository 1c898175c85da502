#include "device/kernels/composing.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include <span>

namespace torch_tpu::device {
namespace {

class OutForm final : public c10::OperatorKernel {
 public:
  explicit OutForm(const char* functional) : functional_(functional) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const auto all = std::span(*stack).last(op.schema().arguments().size());
    const auto outputs = all.last(op.schema().returns().size());
    const auto inputs = all.first(all.size() - outputs.size());
    for (const c10::IValue& output : outputs) {
      at::assert_no_internal_overlap(output.toTensor());
      for (const c10::IValue& input : inputs) {
        if (!input.isTensor() || !input.toTensor().defined()) continue;
        if (op.hasTag(at::Tag::pointwise)) {
          at::assert_no_partial_overlap(output.toTensor(), input.toTensor());
        } else {
          at::assert_no_overlap(output.toTensor(), input.toTensor());
        }
      }
    }
    torch::jit::Stack results(inputs.begin(), inputs.end());
    c10::Dispatcher::singleton()
        .findSchemaOrThrow(op.schema().name().c_str(), functional_)
        .callBoxed(results);
    for (size_t i = 0; i < outputs.size(); ++i) {
      write_out(results[i].toTensor(), outputs[i].toTensor());
    }
    stack->erase(stack->end() - std::ssize(all), stack->end() - std::ssize(outputs));
  }

 private:
  const char* functional_;
};

}  // namespace

torch::jit::Stack call_own(const char* name, torch::jit::Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return arguments;
}

void check_later(const at::Tensor& holds, std::string_view message) {
  call_own("torch_tpu::check", {holds, message});
}

at::Tensor& write_out(const at::Tensor& result, at::Tensor& out) {
  TORCH_CHECK(out.scalar_type() == result.scalar_type(), "Expected out tensor to have dtype ",
              result.scalar_type(), ", but got ", out.scalar_type(), " instead");
  TORCH_CHECK(out.device() == result.device(), "Expected out tensor to have device ",
              result.device(), ", but got ", out.device(), " instead");
  at::native::resize_output(out, result.sizes());
  return out.copy_(result);
}

void derive_out_form(torch::Library& aten, const char* name, const char* functional) {
  aten.impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<OutForm>(functional)));
}

}  // namespace torch_tpu::device
