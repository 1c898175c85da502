#include "runtime/mappings.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <iterator>
#include <mutex>

namespace torch_tpu::runtime {
namespace {

int64_t most_mappings() {
  int64_t limit = 0;
  return std::ifstream("/proc/sys/vm/max_map_count") >> limit ? limit : 65530;
}

int64_t mappings() {
  std::ifstream list("/proc/self/maps");
  return std::count(std::istreambuf_iterator<char>(list), {}, '\n');
}

}  // namespace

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
