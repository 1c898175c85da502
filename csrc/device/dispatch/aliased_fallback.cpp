// Runs an op on the CPU when it writes to memory that several of its arguments share. PyTorch's
// fallback copies each argument apart, which loses writes and hides overlaps.
#include <ATen/MemoryOverlap.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

#include <map>
#include <span>

#include "device/bridge.h"
#include "device/dispatch/fallback.h"

namespace torch_tpu::device {
namespace {

using at::Tensor;

// The value with `change` applied to each of its tensors.
c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(Tensor)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList items = value.toList().copy();
  for (size_t i = 0; i < items.size(); ++i) items.set(i, map_tensors(items.get(i), change));
  return items;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// All of a storage, in the type of one of its tensors where that fits.
Tensor whole_storage(const Tensor& tensor) {
  const bool fits = tensor.storage().nbytes() % tensor.itemsize() == 0;
  return at::empty({0}, tensor.options().dtype(fits ? tensor.scalar_type() : at::kByte))
      .set_(tensor.storage());
}

struct Mirror {
  Tensor whole, on_host;
  int uses = 0;
  bool written = false;

  Tensor view_like(const Tensor& tensor) {
    if (!on_host.defined()) on_host = whole.cpu();
    Tensor view = at::empty({0}, tensor.scalar_type());
    view.set_(on_host.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    return view;
  }
};

}  // namespace

bool run_aliased_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.is_mutable()) return false;
  const auto arguments = std::span(stack).last(schema.arguments().size());
  std::map<const c10::StorageImpl*, Mirror> mirrors;
  const auto mirror_of = [&](const Tensor& tensor) -> Mirror& {
    return mirrors[tensor.storage().unsafeGetStorageImpl()];
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    map_tensors(arguments[i], [&](Tensor tensor) {
      if (!on_device(tensor)) return tensor;
      Mirror& mirror = mirror_of(tensor);
      if (!mirror.whole.defined()) mirror.whole = whole_storage(tensor);
      mirror.uses += at::has_internal_overlap(tensor) == at::MemOverlap::Yes ? 2 : 1;
      mirror.written |= is_written(schema.arguments()[i]);
      return tensor;
    });
  }
  const auto is_shared = [](const auto& entry) {
    return entry.second.written && entry.second.uses > 1;
  };
  if (std::ranges::none_of(mirrors, is_shared)) return false;

  std::vector<std::pair<Tensor, Tensor>> written;  // on the device, and on the host
  torch::jit::Stack host;
  for (size_t i = 0; i < arguments.size(); ++i) {
    host.push_back(map_tensors(arguments[i], [&](Tensor tensor) {
      if (!on_device(tensor)) return tensor;
      Mirror& mirror = mirror_of(tensor);
      Tensor copy = mirror.written ? mirror.view_like(tensor) : tensor.cpu();
      if (is_written(schema.arguments()[i])) written.emplace_back(tensor, copy);
      return copy;
    }));
    if (arguments[i].isDevice()) host.back() = at::Device(at::kCPU);
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &host);

  for (const auto& [storage, mirror] : mirrors) {
    if (mirror.written) mirror.whole.copy_(mirror.on_host);
  }
  for (const auto& [tensor, copy] : written) {
    if (tensor.sizes() != copy.sizes()) tensor.resize_(copy.sizes()).copy_(copy);
  }
  stack.resize(stack.size() - arguments.size());
  for (const c10::IValue& result : host) {
    stack.push_back(map_tensors(result, [&](const Tensor& returned) {
      for (const auto& [tensor, copy] : written) {
        if (copy.is_same(returned)) return tensor;
      }
      return returned.to(mirrors.begin()->second.whole.device());
    }));
  }
  return true;
}

}  // namespace torch_tpu::device
