// Operations that a group of devices runs together, each as one replica of the same program.
#pragma once

#include <chrono>

#include "ops/operation.h"

namespace torch_tpu::ops {

class Peers {
 public:
  Peers(hlo::Dims ids, std::chrono::milliseconds limit) : devices(std::move(ids)), timeout(limit) {}
  Peers(Peers&&) = delete;
  virtual ~Peers() = default;

  /// Waits until all are about to launch the program of this digest, and throws if they are not.
  /// Gives a number that is the same for all, and another for each launch.
  virtual int meet(const Digest& program, const std::string& description) = 0;

  /// The plugin's id of each replica's device.
  const hlo::Dims devices;
  /// How long a launch is waited for.
  const std::chrono::milliseconds timeout;
};

/// Those that gather or scatter join or split the first axis.
struct Collective {
  enum class Kind : uint8_t { AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast };
  enum class Reduction : uint8_t { Sum, Product, Min, Max, And, Or, Xor };

  Kind kind;
  Reduction reduction = Reduction::Sum;
  int64_t root = 0;

  /// "all_reduce (sum) of Float[2, 3]", say.
  std::string describe(const hlo::Type& type) const;
  Operation on(hlo::Type type, std::shared_ptr<Peers> peers) const;
};

}  // namespace torch_tpu::ops
