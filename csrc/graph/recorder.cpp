#include "graph/recorder.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "base/policy.h"
#include "graph/capture.h"
#include "graph/events.h"
#include "graph/launch.h"
#include "graph/loops.h"
#include "graph/memory_pressure.h"
#include "graph/repadding.h"
#include "graph/runtime.h"
#include "graph/simulation.h"

namespace torch_tpu::graph {
namespace {

std::shared_ptr<Trace>& thread_trace(int device) {
  thread_local std::vector<std::shared_ptr<Trace>> traces;
  const size_t index = (2 * device) + (Simulation::current() == nullptr ? 0 : 1);
  if (traces.size() <= index) traces.resize(index + 1);
  std::shared_ptr<Trace>& trace = traces[index];
  if (!trace || trace->simulation() != Simulation::number())
    trace = Trace::make(device, Trace::Kind::Thread);
  return trace;
}

// Autograd runs every thread's backward pass on one thread of its own, so a pass is known by its
// task. It is null until the pass has met a pending value or recorded an op.
std::shared_ptr<Trace>& backward_trace(int64_t task, int device) {
  constexpr size_t kRemembered = 256;
  static auto& traces = *new std::map<std::pair<int64_t, int>, std::shared_ptr<Trace>>;
  if (traces.size() > kRemembered) traces.erase(traces.begin());
  return traces[{task, device}];
}

// The first pending value outside `trace` that the call reads.
Array* foreign_value(const Trace* trace, std::span<const View> operands,
                     std::span<const View> results) {
  const auto foreign = [&](const View& view) {
    return view.storage->pending() && view.storage->value()->producer->trace != trace;
  };
  for (const View& view : operands) {
    if (foreign(view)) return view.storage->value();
  }
  for (const View& view : results) {
    if (foreign(view) && !view.whole()) return view.storage->value();
  }
  return nullptr;
}

std::shared_ptr<Trace> choose_trace(Lock& lock, std::span<const View> operands,
                                    std::span<const View> results, const Origin& origin) {
  const int device = results[0].storage->device();
  set_caller(kAnyThread);
  if (!origin.in_backward()) return thread_trace(device);
  std::shared_ptr<Trace> trace = backward_trace(origin.backward_task, device);
  if (trace && trace->kind() == Trace::Kind::Thread) {
    set_caller(trace->thread());
    return trace;
  }
  if (const Array* value = foreign_value(trace.get(), operands, results);
      value != nullptr && value->producer->trace->active()) {
    const std::shared_ptr<Trace> own =
        std::exchange(trace, value->producer->trace->shared_from_this());
    set_caller(trace->thread());
    if (own) flush(lock, *own, own->end());
  }
  if (!trace) trace = Trace::make(device, Trace::Kind::Backward);
  return backward_trace(origin.backward_task, device) = trace;
}

// Computes what the call needs from other traces, and waits while another thread launches this one.
void prepare_to_record(Lock& lock, const Trace& trace, std::span<const View> operands,
                       std::span<const View> results) {
  Device& device = Runtime::get().device(trace.device());
  while (true) {
    device.launched.wait(lock, [&] { return device.launching != &trace; });
    Array* value = foreign_value(&trace, operands, results);
    if (value == nullptr) return;
    materialize(lock, ArrayRef(value));
  }
}

void check_fits(Device& device, const View& view) {
  if (Simulation::current() != nullptr) return;
  require<Error::Kind::OutOfMemory>(
      view.storage->bytes() <= device.memory_bytes, "a tensor of shape ", view.sizes, " needs ",
      view.storage->bytes(), " bytes, and the device has ", device.memory_bytes);
}

void note_initial_state(std::span<const View> operands, std::span<const View> results) {
  for (const View& result : results) {
    Array* updated = result.storage->value();
    if (updated != nullptr &&
        std::ranges::find(operands, result.storage, &View::storage) != operands.end()) {
      updated->initial_state = updated->fresh;
    }
  }
}

// Makes the cuts that are due, has `add_nodes` record a call, and launches it if the mode says so.
void call(uint64_t form, const ops::Operation* operation, std::span<const View> operands,
          std::span<const View> results, const Origin& origin, const auto& add_nodes) {
  if (const Capture* capture = Capture::current()) {
    const Lock lock = lock_graph();
    if (foreign_value(&capture->trace(), operands, results) != nullptr) {
      Capture::forbid("uses a tensor that it was not given");
    }
    add_nodes(Recording(capture->trace(), capture->origin(origin.site)));
    return;
  }
  Device& device = Runtime::get().device(results[0].storage->device());
  for (const auto views : {operands, results}) {
    for (const View& view : views) check_fits(device, view);
  }
  const EventScope events;
  const EagerMode mode = eager_mode().load(std::memory_order_relaxed);
  {
    Lock lock = lock_graph();
    if (Simulation* simulation = Simulation::current()) {
      for (const auto views : {operands, results}) {
        for (const View& view : views) simulation->touch(*view.storage);
      }
    }
    const std::shared_ptr<Trace> trace = choose_trace(lock, operands, results, origin);
    for (size_t position : cuts_due(*trace, operands, origin)) flush(lock, *trace, position);
    if (operation != nullptr && operation->is_captured) {
      if (const auto due = cut_before_captured(*trace, form, operands, origin))
        flush(lock, *trace, *due);
      trace->history.captured_weight += operation->weight;
    }
    if (operation != nullptr && operation->peers) {  // a program has the replicas of one group
      const ops::Peers* before = trace->history.peers;
      if (before != nullptr && before != operation->peers.get()) flush(lock, *trace, trace->end());
      trace->history.peers = operation->peers.get();
    }
    prepare_to_record(lock, *trace, operands, results);
    observe(*trace, form, operands, origin);
    add_nodes(Recording(*trace, origin));
    if (mode != EagerMode::DeferAndFuse) flush(lock, *trace, trace->end());
  }
  if (mode == EagerMode::DeferNeverAndLaunchBlocking) device.queue.drain();
}

// The storage's value once it has been launched, or null if nothing was ever written.
ArrayRef launched_value(Lock& lock, Storage& storage) {
  if (Simulation* simulation = Simulation::current()) simulation->touch(storage);
  ArrayRef value(storage.value());
  if (!value) return value;
  materialize(lock, value);
  check_usable(*value.get());
  Runtime::get().device(storage.device()).queue.share(value->provenance, caller());
  return value;
}

void flush_traces(int device, bool only_with_checks) {
  const EventScope events;
  Runtime::get().device(device);
  Lock lock = lock_graph();
  for (const std::shared_ptr<Trace>& trace : Trace::active_on(device)) {
    if (!only_with_checks || trace->has_checks()) flush_in_passing(lock, *trace, trace->end());
  }
}

}  // namespace

void check_fits(const View& view) {
  check_fits(Runtime::get().device(view.storage->device()), view);
}

void record(const std::shared_ptr<const ops::Operation>& operation, std::span<const View> operands,
            std::span<const Scalar> scalars, std::span<const View> results, const Origin& origin) {
  call(operation->form, operation.get(), operands, results, origin,
       [&](const Recording& recording) {
         ArrayRefs values;
         for (const View& view : operands) values.push_back(recording.read(view));
         if (!origin.taped && !origin.in_backward()) note_initial_state(operands, results);
         ArrayRefs computed;
         for (Array* result : recording.add(operation, values, scalars).results) {
           computed.push_back(ArrayRef(result));
         }
         for (size_t i = 0; i < results.size(); ++i) recording.write(results[i], computed[i]);
       });
}

void run_alone(const std::shared_ptr<const ops::Operation>& operation, const View& operand,
               const View& result, const Origin& origin) {
  Capture::forbid("has a collective");
  const EventScope events;
  Runtime::get().device(result.storage->device());
  Lock lock = lock_graph();
  if (Simulation* simulation = Simulation::current()) simulation->touch(*operand.storage);
  const std::shared_ptr<Trace> trace = choose_trace(lock, {&operand, 1}, {&result, 1}, origin);
  prepare_to_record(lock, *trace, {&operand, 1}, {});
  const ArrayRef value = Recording(*trace, origin).read(operand);
  materialize(lock, value);
  const std::shared_ptr<Trace> own = Trace::make(trace->device(), Trace::Kind::Backward);
  const Origin outside;
  const ArrayRef computed(
      Recording(*own, outside).add(operation, std::array{value.get()}, {}).results[0]);
  flush(lock, *own, own->end());
  result.storage->assign(computed.get());
}

void copy(const View& to, const View& from, const Origin& origin) {
  const uint64_t form = Digest().add(to.sizes.size()).add(static_cast<uint64_t>(to.dtype)).high;
  call(form, nullptr, {&from, 1}, {&to, 1}, origin, [&](const Recording& recording) {
    // Values are immutable, so a clone, or a copy of a storage as bytes, only shares one.
    if (to.dtype == from.dtype && to.conjugate == from.conjugate && to.negative == from.negative &&
        std::ranges::equal(to.sizes, from.sizes) && std::ranges::equal(to.strides, from.strides) &&
        to.whole() && from.whole() && recording.may_share(*to.storage, from.storage->value())) {
      to.storage->share(*from.storage);
    } else {
      recording.write(to, recording.read(from).get());
    }
  });
}

void transfer(Storage& to, Storage& from) {
  Capture::forbid("copies between devices");
  const EventScope events("transfer", "between devices");
  PJRT_Device* device = Runtime::get().device(to.device()).handle;
  Lock lock = lock_graph();
  if (from.staged) {
    to.share(from);
  } else if (const ArrayRef value = launched_value(lock, from)) {
    if (device == Runtime::get().device(from.device()).handle) {
      to.share(from);
      return;
    }
    pjrt::Buffer moved;
    if (value->buffer)
      moved = with_room(to.device(), [&] { return value->buffer.copy_to_device(device); });
    const ArrayRef copy = ArrayRef::of(*value->type, std::move(moved), value->error);
    copy->padding = value->padding;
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
    const Lock lock = lock_graph();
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
  const Lock lock = lock_graph();
  const ArrayRef value = ArrayRef::of(type, std::move(buffer));
  value->uploaded = true;
  storage.assign(value.get());
}

void download(Storage& storage, std::byte* destination) {
  Capture::forbid("reads a value from the device");
  const EventScope events("wait", "read");
  Queue& queue = Runtime::get().device(storage.device()).queue;
  ++stats().host_syncs;
  Lock lock = lock_graph();
  if (Simulation* simulation = Simulation::current()) simulation->touch(storage);
  const bool aside = storage.pending() && is_aside(ArrayRef(storage.value()));
  if (aside) materialize_alone(lock, ArrayRef(storage.value()));
  ArrayRef value = launched_value(lock, storage);
  if (Simulation* simulation = Simulation::current(); simulation != nullptr && value) {
    const hlo::Type type = *value->type;
    value = simulation->real_value(storage);
    if (!value) simulation->note_placeholder(type);
  }
  const auto staged = storage.staged;
  if (const std::shared_ptr<Trace> trace = thread_trace(storage.device());
      trace->has_checks() && !aside) {
    flush(lock, *trace, trace->end());
  }

  const Unlocked unlocked(lock);
  queue.report(value ? &value->buffer : nullptr);
  if (value && value->type->bytes() == storage.bytes()) {
    read(*value.get(), {destination, static_cast<size_t>(storage.bytes())});
    return;
  }
  std::vector<std::byte> bytes =
      staged ? *staged : std::vector<std::byte>(value ? value->type->bytes() : 0);
  if (value) read(*value.get(), bytes);
  bytes.resize(storage.bytes());
  std::ranges::copy(bytes, destination);
}

void synchronize(int device) {
  const EventScope events("wait", "synchronize");
  ++stats().host_syncs;
  flush_traces(device, false);
  Runtime::get().device(device).queue.drain();
}

void launch_pending(int device) { flush_traces(device, false); }

void end_step(int device) {
  Lock lock = lock_graph();
  const std::shared_ptr<Trace> trace = thread_trace(device);
  if (trace->history.backward_end <= trace->begin()) flush(lock, *trace, trace->end());
}

void finish(int device) {
  Queue& queue = Runtime::get().device(device).queue;
  try {
    flush_traces(device, true);
  } catch (const Error&) {
    queue.finish();
    throw;
  }
  queue.finish();
}

std::optional<size_t> begin_optimizer_step(int device, StepTicket ticket) {
  if (Simulation::current() != nullptr || Capture::current() != nullptr) return std::nullopt;
  const Lock lock = lock_graph();
  Trace& trace = *thread_trace(device);
  trace.optimizer_steps.push_back({trace.end(), trace.end() + 1, ticket, false});
  return trace.end();
}

void end_optimizer_step(int device, size_t begin, StepTicket ticket, bool makes_state) {
  const Lock lock = lock_graph();
  Trace& trace = *thread_trace(device);
  std::erase_if(trace.optimizer_steps, [&](const auto& step) { return step.ticket == ticket; });
  if (trace.end() > std::max(begin, trace.begin()))
    trace.optimizer_steps.push_back({begin, trace.end(), ticket, makes_state});
}

int64_t pinned_bytes(int device) {
  const Lock lock = lock_graph();
  std::unordered_set<const Array*> seen;
  int64_t bytes = 0;
  for (const std::shared_ptr<Trace>& trace : Trace::all()) {
    if (trace->device() != device || trace->active()) continue;
    for (const Node* node : trace->nodes_before(trace->end())) {
      for (const Array* array : node->operands) {
        if (array->buffer && array->holders == 0 && seen.insert(array).second)
          bytes += array->type->bytes();
      }
    }
  }
  return bytes;
}

}  // namespace torch_tpu::graph
