#include "runtime/events.h"

#include <chrono>
#include <mutex>

namespace torch_tpu::runtime {
namespace {

thread_local std::vector<Event> undelivered;

struct Shared {
  std::mutex mutex;
  std::vector<Event> runs;
};

Shared& shared() {
  static auto& instance = *new Shared;  // the plugin's threads may outlive static destructors
  return instance;
}

}  // namespace

int64_t Event::now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

void Event::describe(const graph::Graph& graph) {
  for (const graph::Node& node : graph.nodes) {
    const ops::Operation& operation = *node.operation;
    ops.push_back({node.site, operation.name, {}, graph::constants_of(operation)});
    for (const hlo::Type& type : operation.operands)
      ops.back().operands.push_back(str(type.dtype, type.dims));
  }
}

Watcher& watcher() {
  static auto& instance = *new Watcher;  // its functions must not be destroyed after Python
  return instance;
}

void report(Event event) {
  event.end = Event::now();
  undelivered.push_back(std::move(event));
}

void report_when_done(const pjrt::Event& done, std::string name) {
  done.on_ready([name = std::move(name), start = Event::now()] {
    const std::scoped_lock lock(shared().mutex);
    shared().runs.push_back({"run", name, start, Event::now()});
  });
}

std::vector<Event> take_finished_runs() {
  const std::scoped_lock lock(shared().mutex);
  return std::exchange(shared().runs, {});
}

EventScope::EventScope(const char* kind, std::string_view name) {
  if (watching()) own_ = std::make_unique<Event>(Event{kind, std::string(name), Event::now()});
}

EventScope::~EventScope() {
  try {
    if (own_) report(std::move(*own_));
    if (!undelivered.empty()) watcher().deliver(std::exchange(undelivered, {}));
  } catch (...) {  // NOLINT(bugprone-empty-catch): a tool must not fail the work that it watches
  }
}

}  // namespace torch_tpu::runtime
