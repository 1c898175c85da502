#include "trace/storage.h"

#include <atomic>

#include "trace/snapshot.h"

namespace torch_tpu::trace {
namespace {

std::atomic<uint64_t> storages_made = 0;
uint64_t versions = 0;  // under the global lock

}  // namespace

Storage::Storage(int device, int64_t bytes)
    : device_(device),
      bytes_(bytes),
      id_(storages_made.fetch_add(1, std::memory_order_relaxed) + 1) {}

Storage::~Storage() {
  if (pjrt::Plugin::in_forked_child()) return;
  const Lock lock = global_lock();
  if (Snapshot* snapshot = Snapshot::current()) snapshot->forget(*this);
  if (value_ != nullptr) let_go(value_);
}

void Storage::let_go(Array* value) {
  if (value->written_to == this) value->written_to = nullptr;
  --value->holders;
  ArrayRef::adopt(value);
}

uint64_t Storage::last_id() { return storages_made; }

void Storage::resize(int64_t bytes) {
  bytes_ = bytes;
  offloaded.reset();
  was_freed |= bytes == 0;
  if (bytes == 0) assign(nullptr);
  if (staged) {
    auto resized = std::make_shared<std::vector<std::byte>>(*staged);
    resized->resize(bytes);
    staged = std::move(resized);
  }
}

void Storage::share(const Storage& other) {
  auto bytes = other.staged;
  assign(other.value_);
  staged = std::move(bytes);
}

void Storage::assign(Array* value) {
  if (Snapshot* snapshot = Snapshot::current()) snapshot->note_write(*this);
  staged.reset();
  offloaded.reset();
  if (value == value_) return;
  if (value != nullptr) {
    ++value->references;
    ++value->holders;
    value->storage = id_;
  }
  if (Array* old = std::exchange(value_, value)) {
    old->storage = id_;
    old->superseded = true;
    if (old->version == 0) old->version = ++versions;
    if (pending() && value->replaces == 0) {
      value->replaces = old->version;
      value->written_to = this;
    }
    let_go(old);
  }
}

}  // namespace torch_tpu::trace
