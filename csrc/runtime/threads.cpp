#include "runtime/threads.h"

#include <mutex>
#include <set>

#include "pjrt/plugin.h"

namespace torch_tpu::runtime {
namespace {

struct Living {
  std::mutex mutex;
  std::set<ThreadId> ids;
  ThreadId last = kAnyThread;
};

Living& living() {
  static auto& all = *new Living;  // threads may outlive static destructors
  return all;
}

struct Registration {
  Registration() {
    const std::scoped_lock lock(living().mutex);
    id = ++living().last;
    living().ids.insert(id);
  }
  Registration(Registration&&) = delete;
  ~Registration() {
    if (pjrt::Plugin::in_forked_child()) return;  // where the lock's owner may be gone
    const std::scoped_lock lock(living().mutex);
    living().ids.erase(id);
  }

  ThreadId id;
};

thread_local ThreadId served = kAnyThread;

}  // namespace

ThreadId this_thread() {
  thread_local const Registration registration;
  return registration.id;
}

bool has_ended(ThreadId thread) {
  const std::scoped_lock lock(living().mutex);
  return !living().ids.contains(thread);
}

ThreadId caller() { return served == kAnyThread ? this_thread() : served; }
void set_caller(ThreadId thread) { served = thread; }

}  // namespace torch_tpu::runtime
