#include "graph/events.h"

#include <chrono>

namespace torch_tpu::graph {
namespace {

thread_local std::vector<Event> undelivered;

struct Shared {
  std::mutex mutex;
  std::vector<std::string> labels{""};
  std::vector<Event> runs;
};

Shared& shared() {
  static auto& instance = *new Shared;  // the plugin's threads may outlive static destructors
  return instance;
}

Event::Op describe(const Node& node) {
  const ops::Operation& operation = *node.operation;
  Event::Op op{node.site, operation.name};
  for (const hlo::Type& type : operation.operands)
    op.operands.push_back(str(type.dtype, type.dims));
  for (const ops::Argument& argument : operation.arguments) {
    std::string text = argument.text;
    if (argument.kind == ops::Argument::Kind::Number) text = str(argument.number.real);
    if (argument.kind == ops::Argument::Kind::Shape) text = str(argument.type.dims);
    if (!argument.ints.empty()) text = str(argument.ints);
    if (!text.empty()) op.constants += str(op.constants.empty() ? "" : ", ", text);
  }
  return op;
}

}  // namespace

int64_t Event::now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

Event Event::of(std::string kind, std::string name, const Cut& cut, bool with_ops) {
  Event event{std::move(kind), std::move(name), now()};
  event.form = cut.forms().back().high;
  event.training = cut.backward_end > 0;
  for (size_t i = 0; with_ops && i < cut.nodes.size(); ++i)
    event.ops.push_back(describe(*cut.nodes[i]));
  return event;
}

Watcher& watcher() {
  static auto& instance = *new Watcher;  // its functions must not be destroyed after Python
  return instance;
}

uint32_t add_site(std::string label) {
  const std::scoped_lock lock(shared().mutex);
  shared().labels.push_back(std::move(label));
  return shared().labels.size() - 1;
}

std::string site_label(uint32_t site) {
  const std::scoped_lock lock(shared().mutex);
  return shared().labels.at(site);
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

}  // namespace torch_tpu::graph
