#include "device/offload.h"

#include <ATen/ExpandUtils.h>
#include <c10/core/GradMode.h>
#include <c10/util/strides.h>

#include "base/policy.h"
#include "device/autograd.h"
#include "device/operation_memo.h"
#include "execution/recorder.h"
#include "execution/transfers.h"
#include "hlo/placement.h"
#include "ops/translation.h"
#include "runtime/runtime.h"

namespace torch_tpu::device {
namespace {

ops::Operation placement(const hlo::Type& type, bool to_host) {
  ops::Operation operation{.name = to_host ? "torch_tpu::offload" : "torch_tpu::reload",
                           .operands = {type},
                           .offloads = to_host,
                           .reloads = !to_host};
  operation.lower = [to_host](ops::Op& op) -> hlo::Values {
    if (!op.translation().target().has_host_memory) return {op.tensor(0)};
    return {to_host ? hlo::to_host(op.tensor(0)) : hlo::from_host(op.tensor(0))};
  };
  return operation;
}

// All of a storage goes to another, in the shape that it has, so nothing is rearranged.
void move_all(trace::Storage& to, trace::Storage& from, const hlo::Type& type, bool to_host) {
  const c10::DimVector strides = c10::contiguous_strides(type.dims);
  const trace::View source{&from, type.dtype, type.dims, strides};
  const trace::View target{&to, type.dtype, type.dims, strides};
  trace::Origin origin = current_origin();
  origin.recomputed = false;  // or a barrier would stand between a parameter and its copy
  static auto& known = *new OperationMemo(policy::kSignatures);
  const auto operation = known.get(Digest().add(str(type, to_host ? " out" : " in")),
                                   [&] { return placement(type, to_host); });
  execution::record(operation, {&source, 1}, {}, {&target, 1}, origin);
}

// JAX is known to offload narrow floats.
bool is_worth_moving(const at::Tensor& tensor, trace::Storage& storage, bool is_weight) {
  return tensor.is_floating_point() && tensor.element_size() <= 4 &&
         storage.bytes() >= policy::kFewestOffloadedBytes &&
         !(is_weight && storage.long_lived() && !storage.was_freed);
}

}  // namespace

Offloaded::Offloaded(const at::Tensor& tensor, bool is_weight)
    : layout_(tensor.sizes(),
              tensor.is_non_overlapping_and_dense()
                  ? tensor.strides().vec()
                  : at::infer_dense_strides(tensor.sizes(), tensor.strides()),
              tensor.scalar_type()) {
  const c10::NoGradGuard unseen;
  const bool is_whole = view_of(tensor).whole() && tensor.is_non_overlapping_and_dense() &&
                        !tensor.is_conj() && !tensor.is_neg();
  const at::Tensor whole =
      is_whole ? tensor : layout_.allocate(tensor.device().index()).copy_(tensor);
  const trace::View view = view_of(whole);
  trace::Storage& storage = *view.storage;
  const auto fresh = std::make_shared<trace::Storage>(storage.device(), storage.bytes());
  translated([&] {
    runtime::Lock lock = runtime::global_lock();
    is_on_host_ = is_worth_moving(whole, storage, is_weight);
    // Several ops often save one value, each in a shape of its own.
    if (is_on_host_) kept_ = storage.offloaded.lock();
    const trace::Array* value = kept_ ? kept_->value() : storage.value();
    const bool is_alike = value != nullptr && value->type->dtype == view.dtype &&
                          value->type->bytes() == storage.bytes();
    type_ = is_alike ? *value->type : view.stored_type();
    lock.unlock();
    if (kept_ && is_alike) return;
    kept_ = fresh;
    if (!is_on_host_) {
      trace::View copy = view;
      copy.storage = kept_.get();
      if (view.numel() > 0) execution::copy(copy, view, current_origin());
      return;
    }
    move_all(*kept_, storage, type_, true);
    lock.lock();
    storage.offloaded = kept_;
  });
}

at::Tensor Offloaded::restore() const {
  at::Tensor tensor = layout_.allocate(static_cast<c10::DeviceIndex>(kept_->device()));
  const trace::View view = view_of(tensor);
  trace::View kept = view;
  kept.storage = kept_.get();
  translated([&] {
    if (is_on_host_) {
      move_all(*view.storage, *kept_, type_, false);
    } else if (view.numel() > 0) {
      execution::copy(view, kept, current_origin());
    }
  });
  return tensor;
}

void Offloaded::read(const at::Tensor& to) const {
  TORCH_CHECK_VALUE(to.is_cpu() && to.scalar_type() == layout_.dtype &&
                        to.sizes().equals(layout_.sizes) && to.strides().equals(layout_.strides),
                    "Expected a CPU tensor that is laid out as the offloaded one");
  if (to.numel() == 0) return;
  translated([&] { execution::download(*kept_, static_cast<std::byte*>(to.mutable_data_ptr())); });
}

}  // namespace torch_tpu::device
