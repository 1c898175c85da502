// The one client of a process, its devices, and their memory.
#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "pjrt/client.h"
#include "strict_plugin/host.h"
#include "strict_plugin/signal.h"

namespace torch_tpu::strict {

/// The CPU plugin, with so many devices.
const pjrt::Client& cpu_client(int64_t devices);

struct Client;

struct Device {
  Client& client;
  int64_t place;  // in the slice, and among the CPU plugin's devices
  int64_t id;
  std::array<int64_t, 3> coords;

  PJRT_Device* inner() const;

  PJRT_NamedValue attribute;  // which lends `coords`
  std::mutex mutex;
  int64_t bytes_in_use = 0, peak_bytes = 0;
  /// Launches end in their order.
  std::shared_ptr<Signal> last_launch;
};

/// Counts against a device's limit while it lives, and throws if it does not fit.
class Allocation {
 public:
  Allocation(Device& device, int64_t bytes);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

 private:
  Device& device_;
  int64_t bytes_;
};

/// It is never destroyed.
struct Client {
  /// Throws if the process has one already.
  static Client& create();

  const Host host;
  const Topology topology = host.topology();
  const int64_t memory_limit = topology.memory_limit();
  /// It has a device for every place in the slice, and so can stand in for other processes.
  const pjrt::Client& inner = cpu_client(topology.devices);
  std::deque<Device> devices;
};

}  // namespace torch_tpu::strict
