// A process group, as the programs that hold its collectives see it.
#pragma once

#include <array>
#include <chrono>
#include <set>
#include <string>

#include "base/digest.h"
#include "hlo/type.h"

namespace torch_tpu::ops {

using Facts = std::set<std::array<int64_t, 4>>;

/// The tiers of a program's code that some rank cannot launch.
struct MissingTiers {
  bool quick = true, final = false;
};

/// What a rank is about to launch. A meeting merges those of all ranks into one.
struct Proposal {
  static constexpr int64_t kDiffers = 0;
  static int64_t mark(const Digest& digest) { return static_cast<int64_t>(digest.high | 1); }
  /// For what is wholly given by `digest`.
  static Proposal of(const Digest& digest) { return {mark(digest), mark(digest), mark(digest)}; }

  /// Marks of its executable, of its ops, and of those up to the last collective of its backward
  /// pass. Each is kDiffers unless all ranks have the same.
  int64_t code = kDiffers, ops = kDiffers, core = kDiffers;
  /// Whether the rank would launch its collectives one at a time instead.
  bool tentative = false;
  /// After a meeting it is the same for all ranks, and another for each launch.
  int launch_id = 0;
  /// A meeting gives the union of each of these.
  Facts facts;
  MissingTiers missing;
};

class Peers {
 public:
  Peers(hlo::Dims ids, int64_t own_rank, std::chrono::milliseconds limit)
      : devices(std::move(ids)), rank(own_rank), key(Digest().add(devices)), timeout(limit) {}
  Peers(Peers&&) = delete;
  virtual ~Peers() = default;

  /// Waits for all ranks. A proposal that is not tentative waits until the others make it too, and
  /// throws if they will not.
  virtual Proposal meet(Proposal proposal, const std::string& description) = 0;

  /// The plugin's id of each rank's device.
  const hlo::Dims devices;
  const int64_t rank;
  const Digest key;
  /// How long a launch is waited for.
  const std::chrono::milliseconds timeout;
  /// The collectives that this rank has recorded, and will never launch. Ranks that differ in this
  /// are at different steps, however alike those look.
  int64_t abandoned = 0;
};

}  // namespace torch_tpu::ops
