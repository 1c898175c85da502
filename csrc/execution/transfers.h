// Values between the host and the devices. Each function takes the global lock itself.
#pragma once

#include "pjrt/client.h"
#include "trace/storage.h"

namespace torch_tpu::execution {

/// Gives `to` the bytes of `from`, which is as large and on another device.
void transfer(trace::Storage& to, trace::Storage& from);

/// Gives a storage the host's elements, of which `type` covers all.
void upload(trace::Storage& storage, const hlo::Type& type, const pjrt::HostData& source);

/// What a read does about the work that came after its value's launch.
enum class LaterWork : uint8_t { IsChecked, GoesOn };

/// Waits for all of a storage's bytes. Throws the errors that earlier work has found.
void download(trace::Storage& storage, std::byte* destination,
              LaterWork later = LaterWork::IsChecked);

/// Launches what a storage's value needs, and throws as `download` does. It reads nothing.
void settle(trace::Storage& storage);

/// Launches this thread's pending checks, waits for them, and throws the errors that are due to it.
void await_checks(int device);

/// Carries out a collective that has a `relay`, and whose operand is computed. It is given the
/// lock, and gives that up.
void relay(trace::Lock& lock, trace::Node& collective);

}  // namespace torch_tpu::execution
