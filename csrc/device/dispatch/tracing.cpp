// torch.jit.trace does not record `convolution`, but the `_convolution` that PyTorch's kernel
// calls.
#include "device/dispatch/kernel.h"

#include <ATen/TracerMode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/convolution.h>
#include <torch/library.h>

#include "device/dispatch/registration.h"

namespace torch_tpu::device {
namespace {

// What a trace calls, from whichever device it was taken on. The flags are cuDNN's.
at::Tensor traced_convolution(const at::Tensor& input, const at::Tensor& weight,
                              const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                              at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                              at::IntArrayRef output_padding, int64_t groups, bool /*benchmark*/,
                              bool /*deterministic*/, bool /*cudnn*/, bool /*tf32*/) {
  return at::convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding,
                         groups);
}

}  // namespace

bool trace_convolution(torch::jit::Stack& stack) {
  if (!at::tracer::impl::is_dispatch_enabled()) return false;
  stack.insert(stack.end(), {false, false, true, true});
  c10::Dispatcher::singleton().findSchemaOrThrow("aten::_convolution", "").callBoxed(stack);
  return true;
}

void register_tracing_kernels(torch::Library& aten) {
  aten.impl("_convolution", TORCH_FN(traced_convolution));
}

}  // namespace torch_tpu::device
