#include "runtime/undone_steps.h"

#include <atomic>
#include <mutex>
#include <utility>

namespace torch_tpu::runtime {
namespace {

struct Undone {
  std::mutex mutex;
  std::vector<StepTicket> steps;
  std::atomic<bool> any;
};

Undone& undone() {
  static auto& all = *new Undone();  // other threads may still be running at exit
  return all;
}

}  // namespace

void note_undone(std::span<const StepTicket> steps) {
  const std::scoped_lock lock(undone().mutex);
  undone().steps.insert(undone().steps.end(), steps.begin(), steps.end());
  undone().any = !undone().steps.empty();
}

bool any_undone() { return undone().any; }

std::vector<StepTicket> take_undone() {
  if (!any_undone()) return {};
  const std::scoped_lock lock(undone().mutex);
  undone().any = false;
  return std::exchange(undone().steps, {});
}

}  // namespace torch_tpu::runtime
