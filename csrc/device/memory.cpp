#include "device/memory.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <array>
#include <atomic>

#include "device/bridge.h"
#include "device/context.h"
#include "execution/synchronization.h"
#include "runtime/runtime.h"

namespace torch_tpu::device {
namespace {

class Gauge {
 public:
  void add(int64_t amount) {
    note_peak(added_.fetch_add(amount, kRelaxed) + amount - removed_.load(kRelaxed));
  }
  void note_peak(int64_t now) {
    if (now > peak_.load(kRelaxed)) peak_.store(now, kRelaxed);
  }
  void remove(int64_t amount) { removed_.fetch_add(amount, kRelaxed); }
  int64_t current() const { return added_ - removed_; }
  void reset_peak() { peak_ = current(); }
  void reset_totals() {
    added_before_ = added_.load();
    removed_before_ = removed_.load();
  }

  c10::CachingAllocator::Stat stat() const {
    return {.current = current(),
            .peak = peak_,
            .allocated = added_ - added_before_,
            .freed = removed_ - removed_before_};
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  std::atomic<int64_t> added_, removed_, peak_, added_before_, removed_before_;
};

// Of the storages that exist, whether or not their values have been computed.
struct Usage {
  Gauge bytes, storages;
  std::atomic<int64_t> most_reserved;
};

Usage& usage(int device) {
  static std::array<Usage, kMostDevices> devices;
  return devices.at(device);
}

runtime::Device& device_at(c10::DeviceIndex index) {
  return translated([&]() -> runtime::Device& { return runtime::Runtime::get().device(index); });
}

int64_t reserved_bytes(c10::DeviceIndex index) {
  PJRT_Device* handle = device_at(index).handle;
  return std::max(usage(index).bytes.current() + execution::pinned_bytes(index) +
                      runtime::stats().program_bytes,
                  runtime::Runtime::get().client().memory(handle).in_use);
}

// Libraries compare data pointers to find shared tensors, so each storage has a range of its own.
// No process can map these addresses, and reading one faults rather than giving a wrong value.
void* new_address(size_t bytes) {
  constexpr uint64_t kBase = uint64_t{1} << 62;
  constexpr uint64_t kAlignment = 512;
  constexpr uint64_t kLargestRange = uint64_t{1} << 44;
  static std::atomic<uint64_t> next = 0;
  if (bytes == 0) return nullptr;
  const uint64_t range =
      (std::min(bytes, kLargestRange) + kAlignment - 1) / kAlignment * kAlignment;
  const uint64_t address = kBase + (next.fetch_add(range, std::memory_order_relaxed) % (kBase / 2));
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void release(void* context) {
  const std::unique_ptr<trace::Storage> storage(static_cast<trace::Storage*>(context));
  usage(storage->device()).bytes.remove(storage->bytes());
  usage(storage->device()).storages.remove(1);
}

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return reserve(current_device(), bytes); }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "tpu memory cannot be copied through data pointers");
  }

  bool initialized() override { return runtime::Runtime::started(); }
  // PJRT pools the memory, and orders its reuse after the work that needs it.
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*pointer*/, c10::Stream /*stream*/) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const int64_t reserved = reserved_bytes(device);
    Usage& used = usage(device);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation[0] = stats.active[0] = used.storages.stat();
    const int64_t pinned = execution::pinned_bytes(device);
    used.bytes.note_peak(used.bytes.current() + pinned);
    auto bytes = used.bytes.stat();
    bytes.current += pinned;
    stats.allocated_bytes[0] = stats.active_bytes[0] = stats.requested_bytes[0] = bytes;
    used.most_reserved = std::max({used.most_reserved.load(), reserved, bytes.peak,
                                   device_at(device).largest_launch_bytes.load()});
    stats.reserved_bytes[0] = {.current = reserved, .peak = used.most_reserved};
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    device_at(device).largest_launch_bytes = 0;
    usage(device).most_reserved = 0;
    usage(device).bytes.reset_peak();
    usage(device).storages.reset_peak();
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    device_at(device);
    usage(device).bytes.reset_totals();
    usage(device).storages.reset_totals();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const int64_t total = device_at(device).memory_bytes;
    return {std::max<int64_t>(total - reserved_bytes(device), 0), total};
  }
};

}  // namespace

c10::Allocator& allocator() {
  static auto& instance = *new Allocator;  // tensors may outlive static destructors
  return instance;
}

c10::DataPtr reserve(c10::DeviceIndex device, size_t bytes) {
  device_at(device);
  auto storage = std::make_unique<trace::Storage>(device, bytes);
  usage(device).bytes.add(storage->bytes());
  usage(device).storages.add(1);
  return {new_address(bytes), storage.release(), &release, {kDeviceType, device}};
}

trace::Storage& contents(const c10::DataPtr& pointer) {
  auto* storage = pointer.cast_context<trace::Storage>(&release);
  TORCH_CHECK(storage != nullptr, "This tensor's memory was not allocated by the tpu device");
  return *storage;
}

void resize(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  trace::Storage& stored = storage_of(storage);
  translated([&] {
    const runtime::Lock lock = runtime::global_lock();
    usage(stored.device()).bytes.remove(stored.bytes());
    stored.resize(static_cast<int64_t>(bytes));
    usage(stored.device()).bytes.add(stored.bytes());
  });
  // The graph's storage stays the same object, since a call in progress may refer to it.
  const c10::Device device = storage.device();
  void* context = storage.mutable_data_ptr().release_context();
  storage.set_data_ptr_noswap({new_address(bytes), context, &release, device});
  storage.set_nbytes(bytes);
}

}  // namespace torch_tpu::device
