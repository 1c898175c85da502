// Brings the indices of advanced indexing into the form that the lowerings take.
#include "device/dispatch/kernel.h"

#include <ATen/core/List.h>

#include "device/bridge.h"

namespace torch_tpu::device {
namespace {

bool is_mask(const at::Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

void check_mask(const at::Tensor& mask, const at::Tensor& self, int64_t axis) {
  TORCH_CHECK_INDEX(axis + mask.dim() <= self.dim(), "too many indices for tensor of dimension ",
                    self.dim());
  TORCH_CHECK_INDEX(mask.sizes() == self.sizes().slice(axis, mask.dim()), "The shape of the mask ",
                    mask.sizes(), " does not match the shape of the indexed tensor ", self.sizes(),
                    " at index ", axis);
}

// x[mask] = number has a fixed shape, so it needs no count.
bool fill_through_mask(std::span<c10::IValue> arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  const at::Tensor& values = arguments[2].toTensor();
  if (values.numel() != 1 || values.dim() > 1 || arguments[3].toBool()) return false;
  at::Tensor mask;
  int64_t axis = 0;
  for (const c10::IValue& item : arguments[1].toListRef()) {
    const bool present = item.isTensor() && item.toTensor().defined();
    if (present && (mask.defined() || item.toTensor().scalar_type() != at::kBool)) return false;
    if (present) mask = item.toTensor();
    if (!mask.defined()) ++axis;
  }
  if (!mask.defined() || values.scalar_type() != self.scalar_type()) return false;
  check_mask(mask, self, axis);
  for (axis += mask.dim(); axis < self.dim(); ++axis) mask = mask.unsqueeze(-1);
  self.masked_fill_(mask.to(self.device()), values.reshape({}));
  return true;
}

}  // namespace

bool prepare_indices(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::span<c10::IValue> arguments = std::span(stack).last(op.schema().arguments().size());
  const at::Tensor& self = arguments[0].toTensor();
  TORCH_CHECK(on_device(self),
              "indices should be either on cpu or on the same device as the "
              "indexed tensor (",
              self.device(), ")");
  if (op.schema().name() == "aten::_index_put_impl_" && fill_through_mask(arguments)) {
    stack.resize(stack.size() - arguments.size() + 1);
    return true;
  }

  c10::List<std::optional<at::Tensor>> positions;
  for (const c10::IValue& item : arguments[1].toListRef()) {
    if (!item.isTensor() || !item.toTensor().defined()) {
      positions.push_back(std::nullopt);
    } else if (const at::Tensor& index = item.toTensor(); is_mask(index)) {
      if (index.scalar_type() == at::kByte) {
        TORCH_WARN(
            "indexing with dtype torch.uint8 is now deprecated, please use a dtype torch.bool "
            "instead.");
      }
      check_mask(index, self, std::ssize(positions));
      const at::Tensor found = index.nonzero().to(self.device());
      for (int64_t i = 0; i < index.dim(); ++i) positions.push_back(found.select(1, i));
    } else {
      positions.push_back(index.is_cpu() ? index.to(self.device()) : index);
    }
  }
  arguments[1] = std::move(positions);
  return false;
}

}  // namespace torch_tpu::device
