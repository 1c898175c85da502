// The lock that guards all recorded work, reference counts included, and the caches of programs.
#pragma once

#include <mutex>

#include "pjrt/plugin.h"

namespace torch_tpu::runtime {

using Lock = std::unique_lock<std::mutex>;

/// Whoever holds it must not need the GIL.
inline Lock global_lock() {
  static auto& mutex = *new std::mutex;  // storages may outlive static destructors
  pjrt::Plugin::refuse_forked_child();   // where the lock may belong to a thread that is gone
  return Lock(mutex);
}

/// Gives the lock up for a while.
class Unlocked {
 public:
  explicit Unlocked(Lock& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(Unlocked&&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  Lock& lock_;
};

}  // namespace torch_tpu::runtime
