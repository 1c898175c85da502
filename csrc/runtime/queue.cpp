#include "runtime/queue.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/policy.h"

namespace torch_tpu::runtime {

std::optional<Error> Queue::Work::wait() const {
  try {
    if (timeout && !done.ready()) {
      done.wait({str(*name, " to finish on every rank's device"), *timeout,
                 "All ranks had reached it, so one has died since, or a link of the slice is down. "
                 "Values from before it can still be read."});
    }
    if (flag_copied) flag_copied.wait();
    done.wait();
    for (const pjrt::Event& each : earlier) each.wait();
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::Distributed) throw;
    return Error(error.kind(), str(*name, " failed on the device: ", error.what()));
  }
  return flag_value == 0 ? std::nullopt : std::optional(faults->at(flag_value - 1));
}

uint64_t Queue::push(Task task) {
  auto work = std::make_shared<Work>(Work{std::move(task)});
  if (work->flag) {
    work->flag_copied =
        work->flag.copy_to_host(std::as_writable_bytes(std::span(&work->flag_value, 1)));
  }
  const std::scoped_lock lock(mutex_);
  work->number = pushed_++;
  if (work->flag || work->timeout) checked_until_ = pushed_;
  if (work->timeout) collectives_until_ = pushed_;
  in_flight_.push_back(std::move(work));
  return pushed_;
}

void Queue::post(const Error& error, ThreadId thread) {
  const std::scoped_lock lock(mutex_);
  faults_.add(error, pushed_, Audience(thread));
}

void Queue::share(const Provenance& source, ThreadId thread) {
  if (source.thread == thread || source.thread == kAnyThread) return;
  const std::scoped_lock lock(mutex_);
  for (const auto& work : in_flight_) {
    if (work->number < source.until && work->flag && work->audience.includes(source.thread))
      work->audience.add(thread);
  }
  faults_.share(source, thread);
}

bool Queue::stuck() const {
  return !in_flight_.empty() && in_flight_.front()->timed_out && !in_flight_.front()->done.ready();
}

void Queue::retire_before(uint64_t number, std::unique_lock<std::mutex>& lock) {
  while (!in_flight_.empty() && in_flight_.front()->number < number) {
    const std::shared_ptr<Work> oldest = in_flight_.front();
    if (const auto& timeout = oldest->timed_out; timeout && stuck()) throw Error(*timeout);
    lock.unlock();
    std::optional<Error> error;
    try {
      error = oldest->wait();
    } catch (const Error& timeout) {
      lock.lock();
      oldest->timed_out = timeout;
      throw;
    }
    lock.lock();
    if (in_flight_.empty() || in_flight_.front() != oldest) continue;  // another thread was first
    in_flight_.pop_front();
    if (!error) continue;
    if (oldest->flag_value > 0 && oldest->flag_value <= oldest->step_faults)
      note_undone(oldest->steps);
    faults_.add(*error, oldest->number, oldest->audience);
  }
}

void Queue::throttle() {
  std::unique_lock lock(mutex_);
  if (pushed_ > policy::kMostInFlight) retire_before(pushed_ - policy::kMostInFlight, lock);
}

void Queue::report(const pjrt::Buffer* wanted, uint64_t until) {
  std::unique_lock lock(mutex_);
  const auto computed = [&] { return wanted == nullptr || wanted->ready_event().ready(); };
  if (!(stuck() && computed())) {
    retire_before(std::min(checked_until_, until), lock);
    if (faults_.any_due_to(caller())) retire_before(checked_until_, lock);
  }
  faults_.throw_own(caller());
}

void Queue::verify(const Provenance& work) {
  std::unique_lock lock(mutex_);
  retire_before(work.until, lock);
  // A later launch may repeat the check, and a thread is to hear of it once.
  if (faults_.any_due_to(work.thread)) retire_before(checked_until_, lock);
  faults_.throw_own(work.thread);
}

void Queue::await_collectives() {
  std::unique_lock lock(mutex_);
  retire_before(collectives_until_, lock);
}

void Queue::await_all() {
  std::unique_lock lock(mutex_);
  retire_before(pushed_, lock);
}

Queue::Completion Queue::completion() {
  // The last callback to let go of it reads the clock.
  struct Countdown {
    std::promise<std::chrono::steady_clock::time_point> time;
    ~Countdown() { time.set_value(std::chrono::steady_clock::now()); }
  };
  const auto countdown = std::make_shared<Countdown>();
  const auto await = [&](const pjrt::Event& event) {
    if (!event.ready()) event.on_ready([countdown] {});
  };
  const std::scoped_lock lock(mutex_);
  for (const auto& work : in_flight_) {
    for (const pjrt::Event& each : work->earlier) await(each);
    await(work->done);
  }
  return countdown->time.get_future();
}

void Queue::drain() {
  await_all();
  const std::scoped_lock lock(mutex_);
  faults_.throw_own_or_orphaned(caller());
}

void Queue::finish() {
  std::unique_lock lock(mutex_);
  if (!stuck()) retire_before(pushed_, lock);  // a timeout has been thrown where it was found
  faults_.throw_untold();
}

}  // namespace torch_tpu::runtime
