// What the tools that explain a run are told. While none is watching, that is only compiles and
// warnings.
#pragma once

#include <atomic>
#include <functional>

#include "graph/graph.h"
#include "ops/translation.h"
#include "pjrt/buffer.h"

namespace torch_tpu::runtime {

struct Event {
  struct Op {
    uint32_t site;
    std::string name;
    std::vector<std::string> operands;  // as "Float[2, 3]"
    std::string constants;
  };

  std::string kind;  // compile, launch, run, transfer, wait, fallback, placeholder or warning
  std::string name;
  int64_t start = 0, end = 0;   // nanoseconds of the system's clock
  uint64_t shapeless_hash = 0;  // of a program
  bool training = false, padded = false;
  bool is_part = false;  // of a compile
  /// Of a launch in parts: whether its loop keeps changing, or it is too long.
  bool is_changing = false, is_too_long = false;
  std::vector<Op> ops;  // of a program that is new to the watcher
  std::vector<std::pair<ops::KernelChoice, int>>
      kernels;  // of the same, and how often each is made

  static int64_t now();
  void describe(const graph::Graph& graph);
};

struct Watcher {
  /// 0 while nobody watches, and otherwise another number for each watch.
  std::atomic<uint64_t> epoch = 0;
  /// Whether each op is to know its place in the user's code.
  std::atomic<bool> wants_sites = false;
  /// These may run Python.
  std::function<void(std::vector<Event>)> deliver;
  std::function<uint32_t()> current_site;
};

Watcher& watcher();
inline bool watching() { return watcher().epoch.load(std::memory_order_relaxed) != 0; }

/// Ends it now, and keeps it for this thread's next EventScope.
void report(Event event);
/// Has a "run" end when the work does.
void report_when_done(const pjrt::Event& done, std::string name);
std::vector<Event> take_finished_runs();

/// Hands the thread's events over at its end, when the global lock must be free. If it has a kind
/// and somebody is watching, its own lifetime is one of them.
class EventScope {
 public:
  EventScope() = default;
  EventScope(const char* kind, std::string_view name);
  EventScope(EventScope&&) = delete;
  ~EventScope();

 private:
  std::unique_ptr<Event> own_;
};

}  // namespace torch_tpu::runtime
