// Launching and awaiting a device's pending work. Each function takes the global lock itself.
#pragma once

#include <cstdint>

namespace torch_tpu::execution {

/// Launches the pending work of every thread on `device`, and waits for it.
void synchronize(int device);

/// The same, without waiting.
void launch_pending(int device);
/// Launches this thread's pending work, unless that is a training step, which the next one cuts.
void end_step(int device);

/// Waits for the work in flight, and launches pending work only if it has checks to make.
void finish(int device);

/// The bytes of the values that no tensor holds, and that values left pending by a launch need.
int64_t pinned_bytes(int device);

}  // namespace torch_tpu::execution
