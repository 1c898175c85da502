#include "execution/transfers.h"

#include <algorithm>

#include "base/policy.h"
#include "execution/executor.h"
#include "execution/host_copies.h"
#include "execution/launch.h"
#include "execution/repadding.h"
#include "execution/verification.h"
#include "runtime/memory_pressure.h"
#include "trace/capture.h"
#include "trace/segment_ends.h"
#include "trace/snapshot.h"

namespace torch_tpu::execution {
namespace {

// The storage's value once it has been launched, or null if nothing was ever written.
ArrayRef launched_value(Lock& lock, Storage& storage) {
  Executor::current()->touch(storage);
  ArrayRef value(storage.value());
  if (!value) return value;
  materialize(lock, value);
  check_usable(*value.get());
  Runtime::get().device(storage.device()).queue.share(value->provenance, caller());
  return value;
}

// Whether the value has been computed without the rest of its trace.
bool compute_aside(Lock& lock, const ArrayRef& value) {
  if (const auto end = end_of_unneeded_step(value)) flush(lock, *value->producer->trace, *end);
  if (value->pending() && evaluate_bookkeeping(lock, value)) return true;
  if (!value->pending() || !is_aside(value)) return false;
  materialize_alone(lock, value);
  return true;
}

void launch_checks(Lock& lock, int device) {
  const std::shared_ptr<Trace> trace = Trace::of_this_thread(device);
  if (trace->has_checks()) flush(lock, *trace, trace->end());
}

}  // namespace

void transfer(Storage& to, Storage& from) {
  Capture::forbid("copies between devices");
  const EventScope events("transfer", "between devices");
  PJRT_Device* device = Runtime::get().device(to.device()).handle;
  Lock lock = global_lock();
  const bool is_gradient = from.pending() && from.value()->producer->backward;
  if (from.staged) {
    to.share(from);
  } else if (const ArrayRef value = launched_value(lock, from)) {
    if (device == Runtime::get().device(from.device()).handle) {
      to.share(from);
      return;
    }
    // No read or update on the other device would hear of this one's errors.
    if (is_gradient) {
      verify_steps_of(lock, value->provenance.thread);
    } else {
      const Unlocked unlocked(lock);
      report_faults(from.device(), &value->buffer);
    }
    pjrt::Buffer moved;
    if (value->buffer)
      moved = with_room(to.device(), [&] { return value->buffer.copy_to_device(device); });
    const ArrayRef copy = ArrayRef::of(*value->type, std::move(moved), value->error);
    copy->padding = value->padding;
    copy->recipe = value->recipe;
    to.assign(copy.get());
  }
}

void upload(Storage& storage, const hlo::Type& type, const pjrt::HostData& source) {
  const EventScope events("transfer", "to the device");
  Runtime& runtime = Runtime::get();
  // PyTorch loads and copies storages as bytes. On a TPU, a program that turned those into floats
  // would be slow and would pad them many times over.
  if (type.dtype == hlo::DType::U8 && type.rank() == 1) {
    const auto* first = static_cast<const std::byte*>(source.data);
    auto bytes = std::make_shared<std::vector<std::byte>>(first, first + type.bytes());
    const Lock lock = global_lock();
    storage.assign(nullptr);
    storage.staged = std::move(bytes);
    return;
  }
  pjrt::Buffer buffer = with_room(
      storage.device(), [&] { return runtime.upload(storage.device(), type, source); },
      Holding::Nothing);
  if (type.bytes() >= policy::kLargeTransferBytes) {
    Queue& queue = runtime.device(storage.device()).queue;
    queue.push({buffer.ready_event(), std::make_shared<std::string>("a transfer")});
    queue.throttle();
  }
  const Lock lock = global_lock();
  Executor::current()->programs.bookkeeping.note_upload(type);
  const ArrayRef value = ArrayRef::of(type, std::move(buffer));
  value->uploaded = true;
  storage.assign(value.get());
}

void download(Storage& storage, std::byte* destination, LaterWork later) {
  Capture::forbid("reads a value from the device");
  const EventScope events("wait", "read");
  Lock lock = global_lock();
  Executor::current()->touch(storage);
  const bool aside = storage.pending() && compute_aside(lock, ArrayRef(storage.value()));
  if (storage.value() == nullptr || !storage.value()->host_copy) ++stats().host_syncs;
  const auto fetched = storage.pending() ? std::make_shared<std::vector<ArrayRef>>() : nullptr;
  if (fetched) storage.value()->producer->trace->fetched = fetched;
  ArrayRef value = launched_value(lock, storage);
  if (value) value = Executor::current()->readable(storage, std::move(value));
  const auto staged = storage.staged;
  const bool is_behind = later == LaterWork::GoesOn;
  if (!aside && !is_behind) launch_checks(lock, storage.device());
  if (fetched && std::ranges::any_of(
                     *fetched, [&](const ArrayRef& each) { return each.get() != value.get(); })) {
    fetch(lock, storage.device(), std::exchange(*fetched, {}));
  }
  const auto copy = value ? value->host_copy : staged;
  const uint64_t until = is_behind && value ? value->provenance.until : UINT64_MAX;

  const Unlocked unlocked(lock);
  report_faults(storage.device(), value ? &value->buffer : nullptr, until);
  if (value && !copy && value->type->bytes() == storage.bytes()) {
    read(*value.get(), {destination, static_cast<size_t>(storage.bytes())});
    return;
  }
  std::vector<std::byte> bytes =
      copy ? *copy : std::vector<std::byte>(value ? value->type->bytes() : 0);
  if (value && !copy) read(*value.get(), bytes);
  bytes.resize(storage.bytes());
  std::ranges::copy(bytes, destination);
}

void settle(Storage& storage) {
  Capture::forbid("sends a value");
  const EventScope events;
  {
    Lock lock = global_lock();
    launched_value(lock, storage);
  }
  await_checks(storage.device());
}

void await_checks(int device) {
  const EventScope events;
  Lock lock = global_lock();
  launch_checks(lock, device);
  const Unlocked unlocked(lock);
  report_faults(device, nullptr);
}

void relay(Lock& lock, Node& collective) {
  Runtime& runtime = Runtime::get();
  const std::shared_ptr<const ops::Operation> operation = collective.operation;
  const ArrayRef operand(collective.operands[0]), result(collective.results[0]);
  const int device = collective.trace->device();
  ++stats().host_syncs;
  pjrt::Buffer buffer;
  {
    const Unlocked unlocked(lock);
    runtime.device(device).queue.report(&operand->buffer);
    std::vector<std::byte> own(operand->type->bytes());
    read(*operand.get(), own);
    const auto bytes = std::make_shared<std::vector<std::byte>>(operation->relay(own));
    buffer = with_room(
        device,
        [&] { return runtime.upload(device, operation->results[0], {bytes->data(), bytes}); },
        Holding::Nothing);
  }
  collective.unpin();
  if (!result) return;
  result->uploaded = true;
  result->resolve(std::move(buffer));
}

}  // namespace torch_tpu::execution
