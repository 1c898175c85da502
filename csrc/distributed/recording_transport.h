// What all transports share: a collective is an operation, which the trace can defer.
#pragma once

#include "base/memo.h"
#include "base/policy.h"
#include "device/context.h"
#include "distributed/transport.h"
#include "execution/recorder.h"

namespace torch_tpu::distributed {

class RecordingTransport : public Transport {
 public:
  /// `devices` has the plugin's id for each rank. Only a stand-in has no `channel`.
  RecordingTransport(std::shared_ptr<Channel> channel, int rank, hlo::Dims devices);

  at::Tensor run(const ops::Collective& collective, const at::Tensor& x) override;
  void launch_deferred(bool of_any_group) override;

 protected:
  const ops::Peers& peers() const { return *peers_; }
  virtual ops::Operation operation(const ops::Collective& collective, const hlo::Type& type) const;
  virtual execution::Fusing fusing_of(const ops::Collective& collective) const;

 private:
  std::shared_ptr<ops::Peers> peers_;
  int device_ = device::current_device();
  std::mutex mutex_;
  Memo<std::shared_ptr<const ops::Operation>> operations_{policy::kCollectives};
};

hlo::Type type_of(const at::Tensor& x);

}  // namespace torch_tpu::distributed
