#include "base/interruption.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace torch_tpu {
namespace {

void (*checker)() = nullptr;
thread_local int holds = 0;
std::atomic<int> detached = 0;

// A plugin's static destructors would crash a compile that is still running.
void skip_destructors(int status, void* /*unused*/) {
  if (detached == 0) return;
  std::fflush(nullptr);
  _exit(status);
}

}  // namespace

void set_interruption_check(void (*check)()) { checker = check; }

bool interruptible() {
  thread_local const bool main_thread = gettid() == getpid();
  return main_thread && holds == 0 && checker != nullptr;
}

void check_for_interruption() {
  if (!interruptible()) return;
  try {
    checker();
  } catch (...) {
    // Handlers run in reverse order, so this one is added as late as it can be.
    if (detached > 0) on_exit(&skip_destructors, nullptr);
    throw;
  }
}

Uninterrupted::Uninterrupted() { ++holds; }
Uninterrupted::~Uninterrupted() { --holds; }

void detach(std::function<void()> work) {
  std::thread([work = std::move(work)]() mutable {
    work();
    work = nullptr;
    --detached;
  }).detach();
  ++detached;
}

}  // namespace torch_tpu
