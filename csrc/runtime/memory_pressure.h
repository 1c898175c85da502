// What is given up when a device's memory runs out: programs and padded copies, which can be made
// again, and the host's lead over the device, since work in flight holds memory too.
#pragma once

#include <string_view>
#include <vector>

#include "hlo/type.h"
#include "pjrt/client.h"

namespace torch_tpu::runtime {

/// Whether the caller has the global lock.
enum class Holding : uint8_t { Lock, Nothing };

/// Each drops some of those, and is called with the global lock. They are added at load.
std::vector<void (*)()>& unloaders();

void make_room(int device, Holding holding);

/// Calls `allocate`, and if that runs out of memory makes room and calls it once more.
auto with_room(int device, const auto& allocate, Holding holding = Holding::Lock) {
  try {
    return allocate();
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::OutOfMemory) throw;
  }
  make_room(device, holding);
  return allocate();
}

/// Throws unless a launch can have `bytes` more, once the work in flight has ended. A plugin may
/// find that out only after it has taken the donated inputs. Without the global lock.
void check_room(int device, int64_t bytes);

/// With the global lock.
pjrt::Buffer upload_with_room(int device, const hlo::Type& type, const pjrt::HostData& source);

/// XLA's CPU compiler maps three regions of memory for each kernel, and crashes once the process
/// has as many as Linux allows. A few hundred programs are enough. This says whether old ones
/// should be unloaded before `text` is compiled.
bool mappings_run_short(std::string_view text);

}  // namespace torch_tpu::runtime
