#include "base/interruption.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "base/error.h"
#include "base/policy.h"

namespace torch_tpu {
namespace {

void (*checker)() = nullptr;
thread_local int holds = 0;
std::atomic<int> detached = 0;
std::atomic<bool> abandoned = false;

// A plugin's static destructors would crash a compile that is still running, or wait for work that
// will never end.
void skip_destructors(int status, void* /*unused*/) {
  if (detached == 0 && !abandoned) return;
  std::fflush(nullptr);
  _exit(status);
}

double seconds(std::chrono::duration<double> time) { return time.count(); }

}  // namespace

void set_interruption_check(void (*check)()) { checker = check; }

bool interruptible() {
  thread_local const bool main_thread = gettid() == getpid();
  return main_thread && holds == 0 && checker != nullptr;
}

void exit_without_detached_work() {
  if (detached > 0) on_exit(&skip_destructors, nullptr);
}

void check_for_interruption() {
  if (!interruptible()) return;
  try {
    checker();
  } catch (...) {
    // Handlers run in reverse order, so this one is added as late as it can be.
    exit_without_detached_work();
    throw;
  }
}

Uninterrupted::Uninterrupted() { ++holds; }
Uninterrupted::~Uninterrupted() { --holds; }

std::chrono::milliseconds Patience::notice_time() const {
  return std::min<std::chrono::milliseconds>(timeout / 2, policy::kLongWait);
}

std::string Patience::notice() const {
  return str("torch_tpu: still waiting for ", awaited, ", for at most ", seconds(timeout), " s.\n");
}

std::string Patience::timeout_message() const {
  return str("Timed out after ", seconds(timeout), " s of waiting for ", awaited, '.',
             advice.empty() ? "" : " ", advice);
}

void Patience::give_notice() const { std::cerr << notice(); }

void Patience::give_up() const {
  if (!abandoned.exchange(true)) on_exit(&skip_destructors, nullptr);
  fail<Error::Kind::Distributed>(timeout_message());
}

void detach(std::function<void()> work) {
  std::thread([work = std::move(work)]() mutable {
    work();
    work = nullptr;
    --detached;
  }).detach();
  ++detached;
}

}  // namespace torch_tpu
