// The process's PJRT client, its settings and its counters.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <string>

#include "hlo/type.h"
#include "runtime/compiler.h"
#include "runtime/kernel_library.h"
#include "runtime/queue.h"

namespace torch_tpu::runtime {

struct Stats {
  std::atomic<int64_t> compiles, compile_nanoseconds, disk_cache_hits, launches, host_syncs,
      donated_buffers, pending_nodes, buffer_bytes, valueless_bytes, padded_launches, useful_flops,
      padding_flops, program_bytes, unfused_collectives, background_compiles,
      background_nanoseconds, parted_programs, host_evaluations;
  /// The launches that a reset has taken out of their count.
  std::atomic<int64_t> earlier_launches;
};

Stats& stats();

enum class EagerMode : uint8_t { DeferAndFuse, DeferNever, DeferNeverAndLaunchBlocking };

std::atomic<EagerMode>& eager_mode();

/// Whether this thread's caller has chosen its own few shapes, and launches each step itself. Its
/// programs are then not cut at loops, padded, or launched in parts.
bool& shapes_are_fixed();

struct Device {
  PJRT_Device* handle;
  /// No tensor or program larger than this can run.
  int64_t memory_bytes;
  /// The most that one launch has needed, with its arguments and temporaries.
  std::atomic<int64_t> largest_launch_bytes;
  Queue queue;
  /// The trace whose program the plugin is taking just now, if any. It is only compared, under the
  /// global lock.
  const void* launching = nullptr;
  /// The thread that is launching collectives, which must keep their order, and how often one has.
  ThreadId meeting = kAnyThread;
  uint64_t meetings = 0;
  std::condition_variable launched;  // of a change in either
};

class Runtime {
 public:
  /// Does nothing if the runtime has started. After a failure it may be called again, and after a
  /// timeout or an interruption that waits for the rest of the first attempt.
  static void start(const Settings& settings);
  static bool started();
  /// Sets what the first `get` calls to have the runtime started.
  static void set_starter(std::function<void()> starter);
  /// Call it once before taking any lock, since the starter may run Python.
  static Runtime& get();

  const pjrt::Client& client() const { return client_; }
  const Compiler& compiler() const { return compiler_; }
  KernelLibrary& kernels() { return kernels_; }
  const std::string& dump_dir() const { return compiler_.dump_dir(); }
  const ops::Target& target() const { return compiler_.target(); }

  int device_count() const { return static_cast<int>(devices_.size()); }
  Device& device(int index);

  pjrt::Buffer upload(int device, const hlo::Type& type, const pjrt::HostData& source);

 private:
  explicit Runtime(const Settings& settings);

  pjrt::Client client_;
  Compiler compiler_;
  KernelLibrary kernels_;
  std::deque<Device> devices_;
};

}  // namespace torch_tpu::runtime
