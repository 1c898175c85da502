// The few collectives that all of c10d's are made of, and the ways to carry them out.
#pragma once

#include <ATen/core/Tensor.h>

#include "base/policy.h"
#include "device/context.h"
#include "device/operation_memo.h"
#include "execution/deferral.h"
#include "execution/recorder.h"
#include "ops/collectives.h"

namespace torch_tpu::distributed {

class Channel;
class Links;

/// Records a collective as an operation, which the trace can defer.
class Transport {
 public:
  /// `devices` has the plugin's id for each rank. Only a stand-in has no `channel`.
  Transport(std::shared_ptr<Channel> channel, int rank, hlo::Dims devices);
  Transport(Transport&&) = delete;
  virtual ~Transport() = default;

  /// A new tensor on the device of `x`, which is real and not empty.
  virtual at::Tensor run(const ops::Collective& collective, const at::Tensor& x);
  /// Launches what it has deferred, or with `of_any_group` what any on its device has.
  void launch_deferred(bool of_any_group);
  /// Null unless messages can go between the devices themselves.
  virtual std::shared_ptr<Links> links() { return nullptr; }

 protected:
  const ops::Peers& peers() const { return *peers_; }
  virtual ops::Operation operation(const ops::Collective& collective, const hlo::Type& type) const;
  virtual execution::Fusing fusing_of(const ops::Collective& collective) const;

 private:
  std::shared_ptr<ops::Peers> peers_;
  int device_ = device::current_device();
  device::OperationMemo operations_{policy::kCollectives};
};

hlo::Type type_of(const at::Tensor& x);

/// While one lives, this thread's collectives are not deferred.
class Unfused {
 public:
  Unfused();
  Unfused(Unfused&&) = delete;
  ~Unfused();
};

/// While one lives that is `in_force`, this thread's collectives do not wait for the other ranks.
class Asynchronous {
 public:
  explicit Asynchronous(bool in_force);
  Asynchronous(Asynchronous&&) = delete;
  ~Asynchronous();

  /// The outermost of those.
  static Asynchronous* current();

  /// The last collective that would have waited.
  std::optional<execution::PutOff> put_off;
};

/// StableHLO's collectives, between the devices of these ids.
std::unique_ptr<Transport> on_the_device(const std::shared_ptr<Channel>& channel,
                                         const hlo::Dims& devices);
/// Gloo's, on copies of the tensors.
std::unique_ptr<Transport> through_the_host(const std::shared_ptr<Channel>& channel);
/// For a process that stands for one rank of a job. An estimate gets the device's programs, and
/// otherwise the results are as if every rank held the same values.
std::unique_ptr<Transport> standing_in(int rank, hlo::Dims devices);

}  // namespace torch_tpu::distributed
