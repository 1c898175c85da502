// The kinds of tensor that the device does not hold, and the sparse ops that it lacks, say so.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "device/dispatch/registration.h"

namespace torch_tpu::device {
namespace {

class Refusal final : public c10::OperatorKernel {
 public:
  explicit Refusal(const char* layout) : layout_(layout) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* /*stack*/) const {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "The tpu device does not support ", layout_, " tensors (in ",
                                op.schema().name(), "). Keep them on the CPU, or use dense ones.");
  }

 private:
  const char* layout_;
};

void refuse_sparse(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(),
                              " is not implemented for this sparse layout on the tpu device");
}

torch::CppFunction refusal(const char* layout) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Refusal>(layout));
}

}  // namespace

void register_refusals(torch::Library& aten) {
  using Key = c10::DispatchKey;
  const auto refuse = [&](const char* layout, std::optional<Key> key,
                          std::initializer_list<const char*> conversions) {
    if (key) library(torch::Library::IMPL, "_", key).fallback(refusal(layout));
    for (const char* name : conversions) aten.impl(name, refusal(layout));
  };
  for (const Key key : {Key::SparsePrivateUse1, Key::SparseCsrPrivateUse1}) {
    library(torch::Library::IMPL, "_", key)
        .fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_sparse>());
  }
  refuse("strided nested", Key::NestedTensorPrivateUse1, {});
  refuse("torch._mkldnn", {}, {"to_mkldnn"});
  refuse("quantized", Key::QuantizedPrivateUse1,
         {"quantize_per_tensor", "quantize_per_tensor.tensor_qparams",
          "quantize_per_tensor.tensors", "quantize_per_tensor_dynamic", "quantize_per_channel",
          "_empty_affine_quantized", "_empty_per_channel_affine_quantized",
          "_make_per_tensor_quantized_tensor", "_make_per_channel_quantized_tensor"});
}

}  // namespace torch_tpu::device
