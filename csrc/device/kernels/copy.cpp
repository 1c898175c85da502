// Copies to, from, within and between devices.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>

#include "base/policy.h"
#include "device/autograd.h"
#include "device/bridge.h"
#include "device/dispatch/registration.h"
#include "execution/recorder.h"
#include "execution/transfers.h"

namespace torch_tpu::device {
namespace {

bool plain(const at::Tensor& tensor) { return !tensor.is_conj() && !tensor.is_neg(); }

// Whether the two would have the same bytes.
bool alike(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() && plain(a) && plain(b) &&
         (a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous()));
}

void copy_within(const at::Tensor& to, const at::Tensor& from) {
  trace::Origin origin = current_origin();
  const trace::View source = operand_view(from, origin);
  execution::copy(view_of(to), source, origin);
}

at::Tensor compact(const at::Tensor& tensor) {
  at::Tensor copy = at::empty(tensor.sizes(), tensor.options());
  copy_within(copy, tensor);
  return copy;
}

// The elements of `from`, as `to` lays them out. A plugin that is given the user's own memory keeps
// the caller waiting while it tiles them, and one that is given a copy does not. So a copy is made,
// unless it would be large and the caller is willing to wait.
pjrt::HostData source_for(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (alike(to, from) && !non_blocking && to.nbytes() > policy::kMostStagedBytes)
    return {from.const_data_ptr()};
  const std::shared_ptr<void> copy(c10::alloc_cpu(to.nbytes()), &c10::free_cpu);
  if (alike(to, from) && to.nbytes() <= policy::kMostStagedBytes) {
    std::memcpy(copy.get(), from.const_data_ptr(), to.nbytes());
  } else {
    at::from_blob(copy.get(), to.sizes(), to.strides(), to.options().device(at::kCPU)).copy_(from);
  }
  return {copy.get(), copy};
}

void upload(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const trace::View view = view_of(to);
  if (view.whole() && plain(to) && to.numel() == from.numel()) {
    execution::upload(*view.storage, view.stored_type(), source_for(to, from, non_blocking));
    return;
  }
  const at::Tensor staging = at::empty(from.sizes(), to.options());
  upload(staging, from, non_blocking);
  copy_within(to, staging);
}

// A host tensor of the same values. The view is applied on the host, which needs no program, unless
// that would fetch far more than it shows.
at::Tensor fetch(const at::Tensor& from) {
  const size_t bytes = from.storage().nbytes();
  if (bytes > policy::kSmallStorageBytes && from.nbytes() < bytes / 4) return fetch(compact(from));
  view_of(from).check_bounds();
  execution::check_fits(view_of(from));
  const at::Tensor all = at::empty({static_cast<int64_t>(bytes)}, at::kByte);
  execution::download(storage_of(from.storage()), static_cast<std::byte*>(all.mutable_data_ptr()));
  at::Tensor host = at::empty({0}, from.scalar_type());
  host.unsafeGetTensorImpl()->set_storage_keep_dtype(all.storage());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                    from.storage_offset());
  host._set_conj(from.is_conj());
  host._set_neg(from.is_neg());
  return host;
}

void download(const at::Tensor& to, const at::Tensor& from) {
  const trace::View view = view_of(from);
  if (to.is_cpu() && view.whole() && alike(to, from)) {
    execution::download(*view.storage, static_cast<std::byte*>(to.mutable_data_ptr()));
  } else {
    to.copy_(fetch(from));
  }
}

void copy_between(const at::Tensor& to, const at::Tensor& from) {
  const at::Tensor staging = at::empty(from.sizes(), from.options().device(to.device()));
  execution::transfer(storage_of(staging.storage()), storage_of(compact(from).storage()));
  copy_within(to, staging);
}

at::Tensor& copy_(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.is_same(from)) return to;
  if (from._is_zerotensor()) return to.zero_();
  if (to.sizes() != from.sizes()) {
    const auto common = at::infer_size_dimvector(to.sizes(), from.sizes());
    TORCH_CHECK(to.sizes() == c10::IntArrayRef(common), "output with shape ", to.sizes(),
                " doesn't match the broadcast shape ", common);
  }
  if (to.numel() == 0) return to;
  if (to.is_alias_of(from) && to.storage_offset() == from.storage_offset() && alike(to, from))
    return to;
  at::assert_no_internal_overlap(to);
  translated([&] {
    if (!on_device(to)) {
      download(to, from);
    } else if (!on_device(from)) {
      upload(to, from.cpu(), non_blocking);
    } else if (to.device() != from.device()) {
      copy_between(to, from);
    } else {
      at::assert_no_partial_overlap(to, from);
      if (from.is_complex() && !to.is_complex() && to.scalar_type() != at::kBool) {
        TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
      }
      copy_within(to, from);
    }
  });
  return to;
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  at::Tensor destination = to;
  return copy_(destination, from, non_blocking);
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) {
    to.resize_(from.sizes());
    if (from.is_non_overlapping_and_dense()) to.as_strided_(from.sizes(), from.strides());
  }
  return to.copy_(from);
}

at::Scalar item(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  return translated([&] { return fetch(self.as_strided({}, {})); }).item();
}

}  // namespace

void register_copy_kernels(torch::Library& aten) {
  aten.impl("copy_", TORCH_FN(copy_));
  aten.impl("_copy_from", TORCH_FN(copy_from));
  aten.impl("_copy_from_and_resize", TORCH_FN(copy_from_and_resize));
  aten.impl("_local_scalar_dense", TORCH_FN(item));
}

}  // namespace torch_tpu::device
