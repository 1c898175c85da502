// What the PyTorch side asks of the graph. Each function takes the graph's lock itself.
#pragma once

#include <memory>
#include <span>

#include "graph/undone_steps.h"
#include "graph/view.h"
#include "pjrt/client.h"

namespace torch_tpu::graph {

/// Throws if the view's storage is larger than its device's memory.
void check_fits(const View& view);

/// Defers `operation` on `operands`, and writes its results to `results`.
void record(const std::shared_ptr<const ops::Operation>& operation, std::span<const View> operands,
            std::span<const Scalar> scalars, std::span<const View> results, const Origin& origin);

/// Launches a collective at once, as a program that holds nothing else. `result` is a new tensor.
void run_alone(const std::shared_ptr<const ops::Operation>& operation, const View& operand,
               const View& result, const Origin& origin);

/// Copies within one device, converting and broadcasting.
void copy(const View& to, const View& from, const Origin& origin);

/// Gives `to` the bytes of `from`, which is as large and on another device.
void transfer(Storage& to, Storage& from);

/// Gives a storage the host's elements, of which `type` covers all.
void upload(Storage& storage, const hlo::Type& type, const pjrt::HostData& source);

/// Waits for all of a storage's bytes. Throws the errors that earlier work has found.
void download(Storage& storage, std::byte* destination);

/// Launches the pending work of every thread on `device`, and waits for it.
void synchronize(int device);

/// The same, without waiting.
void launch_pending(int device);
/// Launches this thread's pending work, unless that is a training step, which the next one cuts.
void end_step(int device);

/// Waits for the work in flight, and launches pending work only if it has checks to make.
void finish(int device);

/// This thread's ops between the two calls are one step of an optimizer, which is to hear if it is
/// undone. The first gives `begin`, or nothing while ops are not recorded to be run.
std::optional<size_t> begin_optimizer_step(int device, StepTicket ticket);
void end_optimizer_step(int device, size_t begin, StepTicket ticket, bool makes_state);

/// The bytes of the values that no tensor holds, and that values left pending by a launch need.
int64_t pinned_bytes(int device);

}  // namespace torch_tpu::graph
