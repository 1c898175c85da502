// The few collectives that all of c10d's are made of, and the ways to carry them out.
#pragma once

#include <ATen/core/Tensor.h>

#include "execution/deferral.h"
#include "ops/collectives.h"

namespace torch_tpu::distributed {

class Channel;
class Links;

class Transport {
 public:
  Transport() = default;
  Transport(Transport&&) = delete;
  virtual ~Transport() = default;

  /// A new tensor on the device of `x`, which is real and not empty.
  virtual at::Tensor run(const ops::Collective& collective, const at::Tensor& x) = 0;
  /// Launches what it has deferred, or with `of_any_group` what any on its device has.
  virtual void launch_deferred(bool of_any_group) = 0;
  /// Null unless messages can go between the devices themselves.
  virtual std::shared_ptr<Links> links() { return nullptr; }
};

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
