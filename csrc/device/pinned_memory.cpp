// PJRT stages every transfer itself, so pinned memory is ordinary memory that is known as pinned.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "device/bridge.h"
#include "device/memory.h"

namespace torch_tpu::device {
namespace {

class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& instance() {
    static auto& allocator = *new PinnedAllocator;  // tensors may outlive static destructors
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    const std::scoped_lock lock(mutex_);
    if (data != nullptr) blocks_[static_cast<const char*>(data)] = bytes;
    return {data, data, &free, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool holds(const char* data) {
    const std::scoped_lock lock(mutex_);
    const auto block = blocks_.lower_bound(data);
    return block != blocks_.end() && data < block->first + block->second;
  }

  // A transfer is done with its host memory when its call returns, so there is no cache to manage.
  bool record_event(void* data, void* /*context*/, c10::Stream /*stream*/) override {
    return holds(static_cast<const char*>(data));
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  // A DataLoader forks its workers while another loader's thread may be pinning.
  PinnedAllocator() {
    const auto unlock = [] { mutex_.unlock(); };
    pthread_atfork([] { mutex_.lock(); }, unlock, unlock);
  }

  static void free(void* data) {
    const std::scoped_lock lock(mutex_);
    instance().blocks_.erase(static_cast<const char*>(data));
    c10::free_cpu(data);
  }

  static inline std::mutex mutex_;
  std::map<const char*, size_t, std::greater<>> blocks_;
};

}  // namespace

c10::Allocator& pinned_allocator() { return PinnedAllocator::instance(); }

bool is_pinned(const void* data) {
  return PinnedAllocator::instance().holds(static_cast<const char*>(data));
}

void register_pinned_allocator() {
  at::setHostAllocator(kDeviceType, &PinnedAllocator::instance());
}

}  // namespace torch_tpu::device
