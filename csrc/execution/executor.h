// What becomes of a segment once it has a program. Real runs and dry runs differ only here.
#pragma once

#include "execution/buckets.h"
#include "execution/part_cache.h"
#include "execution/program.h"
#include "execution/program_cache.h"
#include "runtime/runtime.h"
#include "trace/trace.h"
#include "trace/view.h"

namespace torch_tpu::execution {

/// Meets the other ranks, without the lock. It gives the launch's id, unless they do not agree.
/// It adds the tiers that they lack to this rank's.
using Rendezvous = std::function<std::optional<int>(ops::MissingTiers&)>;

/// All but `target`, `purpose`, `buckets`, `parts` and `load` need the global lock.
class Executor {
 public:
  Executor() = default;
  Executor(Executor&&) = delete;
  virtual ~Executor() = default;

  /// That of every thread. Copy it to keep it while the lock is away.
  static std::shared_ptr<Executor>& current();

  virtual const ops::Target& target() const = 0;
  virtual Purpose purpose() const { return Purpose::Run; }
  /// Null if its programs are never padded.
  virtual Buckets* buckets() { return nullptr; }
  /// Null if they are never launched in parts.
  virtual PartCache* parts() { return nullptr; }
  /// What is done with the code of a bucket that will be needed soon, if anything.
  virtual std::function<void(Code&)> foresight() { return nullptr; }

  /// Throws if the view's storage could never have a value.
  virtual void check_fits(const View& /*view*/, const Device& /*device*/) const {}
  /// Comes before any use of a storage's value.
  virtual void touch(Storage& /*storage*/) {}
  /// What the host gets for a storage whose value has been launched. Null stands for zeros.
  virtual ArrayRef readable(Storage& /*storage*/, ArrayRef launched) { return launched; }

  /// Makes the code of `graph`'s program ready to launch.
  virtual void load(Program& /*program*/, const graph::Graph& /*graph*/, const Device& /*device*/) {
  }
  /// It may give the lock up, and the segment is then no longer valid. False says that it has only
  /// waited, or met ranks that do not agree. The first `steps` of the trace's optimizer steps are
  /// part of the segment.
  virtual bool launch(Lock& lock, const std::shared_ptr<Program>& program, const Segment& segment,
                      Trace& trace, size_t steps, const Rendezvous& rendezvous) = 0;

  /// The same for bookkeeping, whose inputs have their copies on the host. It keeps the lock. False
  /// says that a check has failed, and that nothing has changed.
  virtual bool evaluate(const HostProgram& program, const Segment& segment, int device) = 0;

  ProgramCache programs;
};

const std::shared_ptr<Executor>& device_executor();

/// Drops the buckets, and all that is known of how sizes vary. It takes the global lock.
void forget_sizes();
/// The same, and every program that is loaded.
void forget_programs();

enum class Submitted : uint8_t {
  No,
  Yes,
  AfterUnloadingPrograms,
  NeedsFinalCode,  // its quick code has run out of memory, or another rank has none
  NeedsOtherPlan,  // in parts it has run out of memory, or a check has failed
};

/// Launches on the device. It gives the lock up, and the segment is then no longer valid. The first
/// `steps` of the trace's optimizer steps are part of the segment. If it throws with its inputs
/// intact, the nodes stay pending.
Submitted submit(Lock& lock, Program& program, const Segment& segment, Trace& trace, size_t steps,
                 const Rendezvous& rendezvous);

}  // namespace torch_tpu::execution
