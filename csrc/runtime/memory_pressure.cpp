#include "runtime/memory_pressure.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <iterator>
#include <limits>
#include <mutex>

#include "base/interruption.h"
#include "base/policy.h"
#include "runtime/lock.h"
#include "runtime/runtime.h"

namespace torch_tpu::runtime {
namespace {

int64_t available_on_host() {
  std::ifstream info("/proc/meminfo");
  for (std::string word; info >> word;) {
    if (int64_t kibibytes = 0; word == "MemAvailable:" && info >> kibibytes) return kibibytes << 10;
  }
  return std::numeric_limits<int64_t>::max();
}

// The mapping, which is never touched, meets the process's limits as an allocation would.
bool host_has(int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return false;
  munmap(memory, bytes);
  return bytes <= available_on_host();
}

bool has_room(const Device& device, int64_t bytes) {
  const pjrt::Client& client = Runtime::get().client();
  const pjrt::Client::Memory memory = client.memory(device.handle);
  if (memory.limit) return bytes <= *memory.limit - memory.in_use;
  return client.platform_name() != "cpu" || host_has(bytes);
}

int64_t most_mappings() {
  int64_t limit = 0;
  return std::ifstream("/proc/sys/vm/max_map_count") >> limit ? limit : 65530;
}

int64_t mappings() {
  std::ifstream list("/proc/self/maps");
  return std::count(std::istreambuf_iterator<char>(list), {}, '\n');
}

}  // namespace

void check_room(int index, int64_t bytes) {
  Device& device = Runtime::get().device(index);
  if (bytes < std::min(policy::kSmallLaunchBytes, device.memory_bytes >> 10) ||
      has_room(device, bytes))
    return;
  device.queue.await_all();
  require<Error::Kind::OutOfMemory>(has_room(device, bytes), "it needs ", bytes,
                                    " bytes beside its inputs, which is more than is free");
}

std::vector<void (*)()>& unloaders() {
  static auto& all = *new std::vector<void (*)()>;  // threads may outlive static destructors
  return all;
}

void make_room(int device, Holding holding) {
  {
    const Lock lock = holding == Holding::Lock ? Lock() : global_lock();
    for (const auto unload : unloaders()) unload();
  }
  const Uninterrupted may_hold_the_lock;
  Runtime::get().device(device).queue.await_all();
}

pjrt::Buffer upload_with_room(int device, const hlo::Type& type, const pjrt::HostData& source) {
  return with_room(device, [&] { return Runtime::get().upload(device, type, source); });
}

bool mappings_run_short(std::string_view text) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  static const int64_t budget = most_mappings() / 2;
  // Counting is slow, so it waits until a kernel for every line could have used up the room.
  static int64_t room = 0;
  const int64_t most_needed = 3 * std::ranges::count(text, '\n');
  room -= most_needed;
  if (room >= 0) return false;
  const int64_t left = budget - mappings();
  room = left - most_needed;
  return left < 0;
}

}  // namespace torch_tpu::runtime
