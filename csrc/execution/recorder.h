// Takes calls from the PyTorch side. Each function takes the global lock itself.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "execution/deferral.h"
#include "runtime/faults.h"
#include "trace/fusing.h"
#include "trace/view.h"

namespace torch_tpu::execution {

using namespace trace;  // NOLINT(*-using-namespace)

/// Throws if the view's storage is larger than its device's memory.
void check_fits(const View& view);

/// Defers `operation` on `operands`, and writes its results to `results`.
void record(const std::shared_ptr<const ops::Operation>& operation, std::span<const View> operands,
            std::span<const Scalar> scalars, std::span<const View> results, const Origin& origin);

/// Defers a collective, or launches it as a program that holds nothing else. `result` is new. With
/// `origin.alone` even that is put off, and the caller is given the means to launch it.
std::optional<PutOff> collective(const std::shared_ptr<const ops::Operation>& operation,
                                 const View& operand, const View& result, Origin origin,
                                 Fusing fusing);

/// Launches a collective from a thread of its own, ahead of those that are deferred, if `agree`
/// says so. That is told whether the device is free for it, as it then stays. `operand` is
/// computed.
bool collective_aside(const std::shared_ptr<const ops::Operation>& operation, const View& operand,
                      const View& result, const std::function<bool(bool)>& agree);

/// Copies within one device, converting and broadcasting.
void copy(const View& to, const View& from, const Origin& origin);

/// This thread's ops between the two calls are one step of an optimizer, which is to hear if it is
/// undone. The first gives `begin`, or nothing while ops are not recorded to be run.
std::optional<size_t> begin_optimizer_step(int device, const Origin& origin, StepTicket ticket);
void end_optimizer_step(int device, const Origin& origin, size_t begin, StepTicket ticket,
                        bool makes_state);

}  // namespace torch_tpu::execution
