// Moves a message from one rank's device to another's, by a program that only those two run.
#pragma once

#include <ATen/core/Tensor.h>

#include "base/policy.h"
#include "device/operation_memo.h"

namespace torch_tpu::distributed {

class Links {
 public:
  Links(hlo::Dims devices, int rank, std::chrono::milliseconds timeout)
      : devices_(std::move(devices)), rank_(rank), timeout_(timeout) {}

  /// Equal for the tensors that can be the two ends of such a message, and 0 if `x` can be neither.
  static int64_t mark(const at::Tensor& x);

  /// One message, as one of its two ranks sees it.
  struct Talk {
    int source, target;
    /// The same on both, and another for each message.
    int launch_id;
    std::function<void(bool)> say;
    std::function<bool()> hear;
  };

  /// Gives the source's `x`, or nothing on both ranks if either's device is in a collective. The
  /// target's `x` only says the type. Both must have no pending value.
  std::optional<at::Tensor> carry(const Talk& talk, const at::Tensor& x);

 private:
  std::shared_ptr<const ops::Operation> operation_for(const Talk& talk, const hlo::Type& type);

  hlo::Dims devices_;
  int rank_;
  std::chrono::milliseconds timeout_;
  device::OperationMemo operations_{policy::kCollectives};
};

}  // namespace torch_tpu::distributed
