// Ops that make, resize or view a storage, and touch no element.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_efficientzerotensor_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "base/policy.h"
#include "device/bridge.h"
#include "device/context.h"
#include "device/dispatch/registration.h"
#include "device/dispatch/signature.h"
#include "device/memory.h"

namespace torch_tpu::device {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

bool fills_new_memory() {
  return at::globalContext().deterministicAlgorithms() &&
         at::globalContext().deterministicFillUninitializedMemory() && !is_inferring();
}

at::Tensor filled_if_asked(at::Tensor tensor) {
  if (fills_new_memory() && tensor.numel() > 0) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard guard({kDeviceType, index_of(device)});
  at::Tensor tensor =
      at::detail::empty_generic(sizes, &allocator(), kKeys, c10::dtype_or_default(dtype), format);
  if (sizes.size() > 1 && tensor.nbytes() > policy::kSmallStorageBytes && tensor.is_contiguous())
    storage_of(tensor.storage()).allocated_as.assign(sizes.begin(), sizes.end());
  return filled_if_asked(tensor);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  at::detail::check_size_nonnegative(sizes);
  return filled_if_asked(
      Layout(sizes, strides, c10::dtype_or_default(dtype)).allocate(index_of(device)));
}

// Empty `strides` mean contiguous ones.
void reshape_storage(const at::Tensor& self, int64_t offset, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  const size_t bytes =
      strides.empty() ? at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), offset)
                      : at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset);
  if (c10::multiply_integers(sizes) > 0 && bytes > self.storage().nbytes())
    resize(self.storage(), bytes);
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  impl.set_storage_offset(offset);
  if (strides.empty()) {
    impl.set_sizes_contiguous(sizes);
  } else {
    impl.set_sizes_and_strides(sizes, strides);
  }
}

const at::Tensor& resize_(const at::Tensor& self, c10::IntArrayRef sizes,
                          std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format Preserve");
  const auto bytes_before = static_cast<int64_t>(self.storage().nbytes());
  if (self.sizes() != sizes) reshape_storage(self, self.storage_offset(), sizes, {});
  if (format) {
    reshape_storage(self, self.storage_offset(), sizes, {});
    self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  if (fills_new_memory()) at::native::fill_resize_deterministic_(self, bytes_before);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the schema's signature
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage, int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  reshape_storage(self, offset, sizes, strides);
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_storage(self,
                     Layout({0}, {1}, self.scalar_type()).allocate(self.device().index()).storage(),
                     0, {0}, {});
}

// Every copy of a whole storage shares its value until one of the two is written.
at::Tensor lazy_clone(const at::Tensor& self) {
  at::Tensor clone = Layout(self).allocate(self.device().index());
  const at::Tensor bytes =
      Layout({0}, {1}, at::kByte).allocate(self.device().index()).set_(self.storage());
  set_storage(clone, bytes.clone().storage(), self.storage_offset(), self.sizes(), self.strides());
  clone._set_conj(self.is_conj());
  clone._set_neg(self.is_neg());
  return clone;
}

// Lets Module.to move a Parameter's data in place, which is what keeps tied weights tied.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const auto dense = [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
           (on_device(tensor) || tensor.is_cpu() || tensor.is_cuda());
  };
  return self.key_set() == from.key_set() || (dense(self) && dense(from));
}

}  // namespace

void register_storage_kernels(torch::Library& aten) {
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("_efficientzerotensor", TORCH_FN(at::native::_efficientzerotensor));
  aten.impl("resize_", TORCH_FN(resize_));
  aten.impl("set_", TORCH_FN(set_empty));
  aten.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  aten.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  aten.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  aten.impl("_lazy_clone", TORCH_FN(lazy_clone));
  aten.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  aten.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten.impl("view", TORCH_FN(at::native::view));
  aten.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  aten.impl("unfold", TORCH_FN(at::native::unfold));
  aten.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  aten.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  aten.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
  aten.impl("record_stream", [](at::Tensor& /*self*/, c10::Stream /*stream*/) {});
}

}  // namespace torch_tpu::device
