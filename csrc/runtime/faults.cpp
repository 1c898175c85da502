#include "runtime/faults.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "base/policy.h"

namespace torch_tpu::runtime {
namespace {

bool has(const std::vector<ThreadId>& threads, ThreadId thread) {
  return std::ranges::find(threads, thread) != threads.end();
}

struct Undone {
  std::mutex mutex;
  std::vector<StepTicket> steps;
  std::atomic<bool> any;
};

Undone& undone() {
  static auto& all = *new Undone();  // other threads may still be running at exit
  return all;
}

thread_local uint64_t failures = 0;

}  // namespace

bool Audience::includes(ThreadId thread) const {
  return has(waiting_, thread) || has(told_, thread);
}

bool Audience::awaits(ThreadId thread) const {
  return has(waiting_, thread) || has(waiting_, kAnyThread);
}

void Audience::add(ThreadId thread) {
  // A backward pass that knows no thread may be working for one that has been told.
  if (thread == kAnyThread && !told_.empty()) return;
  if (!includes(thread)) waiting_.push_back(thread);
}

void Faults::add(const Error& error, uint64_t launch, Audience audience) {
  std::erase_if(audience.waiting_, [&](ThreadId thread) {
    return std::ranges::any_of(
        faults_, [&](const Fault& earlier) { return has(earlier.audience.waiting_, thread); });
  });
  if (audience.waiting_.empty()) return;
  if (faults_.size() == policy::kMostFaults) faults_.erase(faults_.begin());
  faults_.push_back({error, launch, std::move(audience)});
}

void Faults::share(const Provenance& source, ThreadId thread) {
  for (Fault& fault : faults_) {
    // What a thread makes after it has been told is its own affair.
    if (fault.launch < source.until && has(fault.audience.waiting_, source.thread))
      fault.audience.add(thread);
  }
}

void Faults::throw_first(ThreadId thread, const auto& is_due) {
  const auto due = std::ranges::find_if(faults_, is_due, &Fault::audience);
  if (due == faults_.end()) return;
  const FailedLaunch error(due->error, due->launch);
  std::erase(due->audience.waiting_, thread);
  std::erase(due->audience.waiting_, kAnyThread);
  due->audience.told_.push_back(thread);
  if (due->audience.waiting_.empty()) faults_.erase(due);
  note_failure();
  throw FailedLaunch(error);
}

bool Faults::any_due_to(ThreadId thread) const {
  return std::ranges::any_of(faults_,
                             [&](const Fault& each) { return each.audience.awaits(thread); });
}

void Faults::throw_own(ThreadId thread) {
  throw_first(thread, [&](const Audience& audience) { return audience.awaits(thread); });
}

void Faults::throw_own_or_orphaned(ThreadId thread) {
  throw_own(thread);
  throw_first(thread, [](const Audience& audience) {
    return audience.told_.empty() && std::ranges::all_of(audience.waiting_, has_ended);
  });
}

void Faults::throw_untold() {
  throw_first(caller(), [](const Audience& audience) { return audience.told_.empty(); });
}

void note_failure() { ++failures; }
uint64_t failure_count() { return failures; }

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
