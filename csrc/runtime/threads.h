// Whose work is whose, so that an error reaches the thread that caused it.
#pragma once

#include <cstdint>

namespace torch_tpu::runtime {

/// Never reused.
using ThreadId = uint64_t;
inline constexpr ThreadId kAnyThread = 0;

ThreadId this_thread();
bool has_ended(ThreadId thread);

/// The thread on whose behalf this one works: itself, unless it runs another's backward pass.
ThreadId caller();
void set_caller(ThreadId thread);

/// The launches that a value may have come from: those of `thread` numbered below `until`.
struct Provenance {
  ThreadId thread = kAnyThread;
  uint64_t until = 0;
};

}  // namespace torch_tpu::runtime
