#include "graph/simulation.h"

#include <atomic>
#include <ranges>

#include "graph/runtime.h"
#include "graph/trace.h"

namespace torch_tpu::graph {
namespace {

std::atomic<Simulation*> running = nullptr;

const std::shared_ptr<const Error>& phantom_error() {
  static const auto error = std::make_shared<const Error>(
      Error::Kind::Runtime,
      "This tensor has no value: it was made during torch_tpu.estimate, which executes nothing");
  return error;
}

}  // namespace

Simulation* Simulation::current() { return running.load(std::memory_order_relaxed); }

void Simulation::begin(const ops::Target& target) {
  static uint64_t begun = 0;
  require(current() == nullptr, "torch_tpu.estimate is already running");
  auto simulation = std::make_unique<Simulation>();
  simulation->target_ = target;
  simulation->number_ = ++begun;
  simulation->last_real_storage_ = Storage::last_id();
  simulation->valueless_before_ = stats().valueless_bytes;
  running = simulation.release();
}

void Simulation::end() {
  for (const std::shared_ptr<Trace>& trace : Trace::all()) {
    if (trace->simulation() == number()) trace->retire(trace->end(), Trace::Kind::Failed);
  }
  const std::unique_ptr<Simulation> simulation(running.exchange(nullptr));
  for (auto& [storage, saved] : simulation->saved_) {
    storage->assign(saved.value.get());
    storage->staged = std::move(saved.staged);
    if (saved.value) saved.value->superseded = saved.superseded;
  }
  for (const auto& undo : std::views::reverse(simulation->undo_)) undo();
}

void Simulation::touch(Storage& storage) {
  if (storage.id() > last_real_storage_ || saved_.contains(&storage)) return;
  Array* value = storage.value();
  saved_[&storage] = {ArrayRef(value), storage.staged, value != nullptr && value->superseded};
  if (value == nullptr) return;
  const ArrayRef twin = ArrayRef::of(*value->type, {}, phantom_error());
  storage.assign(twin.get());
  saved_[&storage].unchanged = true;
}

void Simulation::note_write(Storage& storage) {
  touch(storage);
  if (const auto found = saved_.find(&storage); found != saved_.end())
    found->second.unchanged = false;
}

void Simulation::forget(Storage& storage) { saved_.erase(&storage); }

ArrayRef Simulation::real_value(Storage& storage) const {
  const Array* value = storage.value();
  if (value == nullptr) return {};
  if (value->buffer) return ArrayRef(storage.value());
  const auto found = saved_.find(&storage);
  if (found == saved_.end() || !found->second.unchanged) return {};
  return found->second.value->buffer ? found->second.value : ArrayRef();
}

void Simulation::launch(std::shared_ptr<const Program> program, const Cut& cut) {
  int64_t bytes = stats().buffer_bytes + stats().valueless_bytes - valueless_before_;
  for (const Array* input : cut.inputs) bytes -= input->type->bytes();
  for (const auto& [storage, saved] : saved_) {
    if (saved.value && saved.value->buffer) bytes -= saved.value->type->bytes();
  }
  const std::vector<ArrayRef> outputs = cut.hold(program->outputs);
  for (Node* node : cut.pinned()) node->unpin();
  for (const ArrayRef& output : outputs) {
    if (output) output->resolve({}, phantom_error());
  }
  log_.launches.push_back({std::move(program), std::max<int64_t>(bytes, 0)});
}

void check_usable(const Array& array) {
  if (array.error && (array.error != phantom_error() || Simulation::current() == nullptr)) {
    throw Error(*array.error);
  }
}

}  // namespace torch_tpu::graph
