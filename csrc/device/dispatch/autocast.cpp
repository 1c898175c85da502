// torch.autocast("tpu"), with CUDA's lists of ops.
#include <ATen/autocast_mode.h>

#include <span>

#include "device/bridge.h"
#include "device/dispatch/registration.h"

namespace torch_tpu::device {
namespace {

constexpr auto kKey = c10::DispatchKey::AutocastPrivateUse1;

enum class Policy : uint8_t {
  Lower,        // the inputs become the autocast dtype
  Float,        // they become float32
  FloatResult,  // a dtype argument that is not given becomes float32
  Widest,       // they become the widest of them
};

bool eligible(const c10::IValue& value) {
  return value.isTensor() && at::autocast::is_eligible(value.toTensor(), kDeviceType);
}

at::ScalarType widest(std::span<const c10::IValue> values, at::ScalarType dtype) {
  for (const c10::IValue& value : values) {
    if (value.isList()) dtype = widest(value.toListRef(), dtype);
    if (eligible(value)) dtype = at::autocast::prioritize(dtype, value.toTensor(), kDeviceType);
  }
  return dtype;
}

c10::IValue cast(const c10::IValue& value, at::ScalarType dtype) {
  if (eligible(value)) return at::autocast::cached_cast(dtype, value.toTensor(), kDeviceType);
  if (!value.isTensorList()) return value;
  return at::autocast::cached_cast(dtype, at::TensorList(value.toTensorVector()), kDeviceType);
}

template <Policy kPolicy>
void call_with(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(kKey);
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  if constexpr (kPolicy == Policy::FloatResult) {
    c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value_or(0)];
    if (eligible(arguments[0]) && dtype.isNone()) dtype = at::kFloat;
  } else {
    at::ScalarType dtype = at::kFloat;
    if (kPolicy != Policy::Float) dtype = at::autocast::get_autocast_dtype(kDeviceType);
    if (kPolicy == Policy::Widest) dtype = widest(arguments, dtype);
    for (c10::IValue& value : arguments) value = cast(value, dtype);
  }
  op.callBoxed(stack);
}

void refuse_probabilities(const c10::OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(false,
              "binary_cross_entropy and BCELoss are unsafe to autocast. Give the logits to "
              "binary_cross_entropy_with_logits or BCEWithLogitsLoss instead.");
}

template <Policy kPolicy>
void apply(torch::Library& aten, const char* name) {
  aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&call_with<kPolicy>>());
}

}  // namespace

// PyTorch's lists give an op's name, and then its overload if it has one.
#define TORCH_TPU_NAME(name, ...) #name __VA_OPT__("." #__VA_ARGS__),

// NOLINTBEGIN(bugprone-suspicious-missing-comma): a name is joined to its overload
void register_autocast() {
  library(torch::Library::IMPL, "_", kKey).fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = library(torch::Library::IMPL, "aten", kKey);
  // CUDA casts a recurrent layer in cuDNN's op, which has no counterpart here.
  for (const char* name :
       {AT_FORALL_LOWER_PRECISION_FP(TORCH_TPU_NAME) "lstm.input", "lstm.data", "gru.input",
        "gru.data", "rnn_tanh.input", "rnn_tanh.data", "rnn_relu.input", "rnn_relu.data"}) {
    apply<Policy::Lower>(aten, name);
  }
  for (const char* name : {AT_FORALL_FP32(TORCH_TPU_NAME) "norm.Scalar", "norm.ScalarOpt_dim"}) {
    apply<Policy::Float>(aten, name);
  }
  for (const char* name : {AT_FORALL_FP32_SET_OPT_DTYPE(TORCH_TPU_NAME)}) {
    apply<Policy::FloatResult>(aten, name);
  }
  for (const char* name : {AT_FORALL_PROMOTE(TORCH_TPU_NAME)}) apply<Policy::Widest>(aten, name);
  aten.impl("binary_cross_entropy",
            torch::CppFunction::makeFromBoxedFunction<&refuse_probabilities>());
  at::autocast::set_autocast_dtype(kDeviceType, at::kBFloat16);
}
// NOLINTEND(bugprone-suspicious-missing-comma)

}  // namespace torch_tpu::device
