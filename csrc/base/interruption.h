// Waits that Ctrl-C or a timeout can break off. Ctrl-C reaches only the main thread, as in Python.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <utility>

namespace torch_tpu {

/// `check` throws if a signal asks for that. It may run Python, so a waiter must hold no lock.
void set_interruption_check(void (*check)());

bool interruptible();
void check_for_interruption();

/// Makes this thread's waits plain ones, for a caller that must keep a lock.
class Uninterrupted {
 public:
  Uninterrupted();
  Uninterrupted(Uninterrupted&&) = delete;
  ~Uninterrupted();
};

void wait_interruptibly(const auto& future) {
  using std::chrono_literals::operator""ms;
  while (future.wait_for(50ms) != std::future_status::ready) check_for_interruption();
}

/// How long to wait for other processes, which may never come.
struct Patience {
  std::string awaited;  // as in "waiting for ..."
  std::chrono::milliseconds timeout;
  std::string advice;  // sentences for the exception

  /// When a wait says what it is for.
  std::chrono::milliseconds notice_time() const;
  std::string notice() const;
  std::string timeout_message() const;
  void give_notice() const;
  /// Throws an Error of the kind Distributed. The process can then exit without the work.
  [[noreturn]] void give_up() const;

  void wait(const auto& future) const {
    using std::chrono_literals::operator""ms;
    const auto start = std::chrono::steady_clock::now();
    for (bool noticed = false; future.wait_for(50ms) != std::future_status::ready;) {
      check_for_interruption();
      const auto waited = std::chrono::steady_clock::now() - start;
      if (waited >= notice_time() && !std::exchange(noticed, true)) give_notice();
      if (waited >= timeout) give_up();
    }
  }
};

/// Runs `work` on a thread of its own, which the process does not wait for at exit.
void detach(std::function<void()> work);

/// If such a thread is still running at exit, the static destructors so far will not.
void exit_without_detached_work();

/// For a call that cannot be stopped, such as a compile. It must own all that it uses.
template <typename Work>
auto in_background(Work work) {
  auto task = std::make_shared<std::packaged_task<decltype(work())()>>(std::move(work));
  auto result = task->get_future();
  detach([task] { (*task)(); });
  return result;
}

}  // namespace torch_tpu
