// A tensor's value, kept in the host's memory by the device's own programs.
#pragma once

#include "device/bridge.h"

namespace torch_tpu::device {

/// Nothing is launched or waited for to make or restore one. Later writes do not change it.
class Offloaded {
 public:
  /// A weight stays on the device, as it would anyway, unless it has been gathered.
  Offloaded(const at::Tensor& tensor, bool is_weight);

  /// A new tensor on the device, with the same strides if those were dense.
  at::Tensor restore() const;
  /// Waits for the value. `to` is on the CPU, and has the strides that `restore` would give.
  void read(const at::Tensor& to) const;

 private:
  Layout layout_;
  hlo::Type type_;
  /// It is no tensor's, so no other op can meet it, and the allocator does not count it.
  std::shared_ptr<trace::Storage> kept_;
  bool is_on_host_ = false;
};

}  // namespace torch_tpu::device
