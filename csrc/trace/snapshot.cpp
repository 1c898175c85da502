#include "trace/snapshot.h"

#include <atomic>
#include <ranges>

#include "runtime/runtime.h"
#include "trace/trace.h"

namespace torch_tpu::trace {
namespace {

std::atomic<Snapshot*> running = nullptr;

}  // namespace

const std::shared_ptr<const Error>& Snapshot::phantom_error() {
  static const auto error = std::make_shared<const Error>(
      Error::Kind::Runtime,
      "This tensor has no value: it was made during torch_tpu.estimate, which executes nothing");
  return error;
}

Snapshot* Snapshot::current() { return running.load(std::memory_order_relaxed); }

Snapshot& Snapshot::take() {
  static uint64_t begun = 0;
  require(current() == nullptr, "torch_tpu.estimate is already running");
  auto snapshot = std::make_unique<Snapshot>();
  snapshot->number_ = ++begun;
  snapshot->last_real_storage_ = Storage::last_id();
  snapshot->valueless_before_ = stats().valueless_bytes;
  return *(running = snapshot.release());
}

void Snapshot::restore() {
  for (const std::shared_ptr<Trace>& trace : Trace::all()) {
    if (trace->snapshot() == number()) trace->retire(trace->end(), Trace::Kind::Failed);
  }
  const std::unique_ptr<Snapshot> snapshot(running.exchange(nullptr));
  for (auto& [storage, saved] : snapshot->saved_) {
    storage->assign(saved.value.get());
    storage->staged = std::move(saved.staged);
    if (saved.value) saved.value->superseded = saved.superseded;
  }
  for (const auto& undo : std::views::reverse(snapshot->undo_)) undo();
}

void Snapshot::touch(Storage& storage) {
  if (storage.id() > last_real_storage_ || saved_.contains(&storage)) return;
  Array* value = storage.value();
  saved_[&storage] = {ArrayRef(value), storage.staged, value != nullptr && value->superseded};
  if (value == nullptr) return;
  const ArrayRef twin = ArrayRef::of(*value->type, {}, phantom_error());
  storage.assign(twin.get());
  saved_[&storage].unchanged = true;
}

void Snapshot::note_write(Storage& storage) {
  touch(storage);
  if (const auto found = saved_.find(&storage); found != saved_.end())
    found->second.unchanged = false;
}

void Snapshot::forget(Storage& storage) { saved_.erase(&storage); }

ArrayRef Snapshot::real_value(Storage& storage) const {
  const Array* value = storage.value();
  if (value == nullptr) return {};
  if (value->buffer) return ArrayRef(storage.value());
  const auto found = saved_.find(&storage);
  if (found == saved_.end() || !found->second.unchanged) return {};
  return found->second.value->buffer ? found->second.value : ArrayRef();
}

int64_t Snapshot::resident_bytes() const {
  int64_t bytes = stats().buffer_bytes + stats().valueless_bytes - valueless_before_;
  for (const auto& [storage, saved] : saved_) {
    if (saved.value && saved.value->buffer) bytes -= saved.value->type->bytes();
  }
  return bytes;
}

void check_usable(const Array& array) {
  if (array.error && (array.error != Snapshot::phantom_error() || Snapshot::current() == nullptr)) {
    throw Error(*array.error);
  }
}

}  // namespace torch_tpu::trace
