#include "execution/launch.h"

#include <algorithm>
#include <functional>
#include <unordered_set>

#include "base/policy.h"
#include "execution/joint_launch.h"
#include "execution/preparation.h"
#include "execution/verification.h"
#include "trace/snapshot.h"
#include "trace/undo.h"

namespace torch_tpu::execution {
namespace {

// The first values of an optimizer's state. Computed apart, they leave the first step of training
// the same program as the second.
std::vector<ArrayRef> initial_state(const Segment& segment) {
  if (segment.backward_end == 0) return {};
  std::vector<ArrayRef> arrays;
  for (Array* value : segment.values) {
    if (value != nullptr && value->initial_state) arrays.emplace_back(value);
  }
  if (arrays.empty()) return {};
  std::unordered_set<uint64_t> surviving;
  for (uint32_t index : segment.outputs) surviving.insert(segment.values[index]->storage);
  std::erase_if(arrays, [&](const ArrayRef& array) { return !surviving.contains(array->storage); });
  return arrays;
}

void await_turn(Lock& lock, Device& device) {
  device.launched.wait(lock, [&] { return device.launching == nullptr; });
}

// Launches alone an update that has only been waiting for the step in `nodes`, which may fail. It
// says whether there was one.
bool launch_earlier_steps(Lock& lock, Trace& trace, std::span<Node* const> nodes) {
  if (!trace.active() || trace.has_collectives()) return false;
  const size_t end = end_of_earlier_steps(trace, nodes);
  if (end <= trace.begin()) return false;
  flush(lock, trace, end);
  return true;
}

// Launches the nodes that `select` gives, and returns the last program if there was one. It selects
// again after each compile or wait, during which other threads may have changed the trace. Nodes
// that are `in_order` are all that the trace has up to some position, and so may be launched in
// parts.
std::shared_ptr<Program> run(Lock& lock, Trace& trace, bool in_order,
                             const std::function<std::vector<Node*>()>& select) {
  const bool may_split = in_order && trace.active();
  bool try_known_step = may_split;
  bool compiled = false;
  std::vector<ArrayRef> held;
  JointLaunch joint(trace);
  Device& device = Runtime::get().device(trace.device());
  const auto next = [&] {
    await_turn(lock, device);
    return select();
  };
  for (std::vector<Node*> nodes = next(); !nodes.empty(); nodes = next()) {
    const Segment segment(std::move(nodes));
    for (const Array* input : segment.inputs) check_usable(*input);
    Executor& executor = *Executor::current();
    const size_t steps = std::ranges::count_if(trace.optimizer_steps, [&](const auto& step) {
      return in_order && step.begin <= segment.nodes.back()->position;
    });
    const std::vector<Provenance> inherited = inherited_checks(trace, segment);
    if (!inherited.empty() && in_order && launch_earlier_steps(lock, trace, segment.nodes))
      continue;
    for (const Provenance& source : inherited) answer_for(source, trace, device);
    if (trace.unverified_until != 0 && (steps > 0 || may_update(segment, trace))) {
      verify_earlier_launches(lock, trace, device);
    } else if (const std::vector<ArrayRef> state = initial_state(segment); !state.empty()) {
      run(lock, trace, false, [&] { return ancestors(state); });
    } else if (segment.is_joint()) {
      const JointLaunch::Outcome outcome = joint.attempt(lock, segment, steps);
      if (outcome.launched) return outcome.launched;
      run(lock, trace, false, [&] { return ancestors(outcome.apart); });
      for (size_t position : outcome.splits) flush(lock, trace, position);
    } else if (const auto program = executor.programs.find(segment);
               program && !executor.programs.outdated(*program)) {
      if (executor.launch(lock, program, segment, trace, steps, {})) return program;
    } else if (segment.is_adaptable_step() && std::exchange(try_known_step, false)) {
      if (const auto end = executor.programs.known_step_end(segment)) flush(lock, trace, *end);
    } else {
      // A second miss means that another thread keeps dropping outputs. Held, they stay the same.
      if (compiled) held = segment.hold(segment.outputs);
      const Prepared prepared = prepare(lock, segment, device, may_split);
      compiled = prepared.has_program;
      for (size_t position : prepared.splits) flush(lock, trace, position);
    }
  }
  return nullptr;
}

// The values that a training step leaves pending hold on to that step's weights. Most are dropped
// by the next step. Those that outlive it are being kept, so they are computed, and their program
// returns them from then on.
void compute_kept_values(Lock& lock, const Trace& newest) {
  std::vector<std::shared_ptr<Trace>> older = Trace::all();
  std::erase_if(older, [&](const std::shared_ptr<Trace>& trace) {
    return trace.get() == &newest || !trace->needs_all_outputs ||
           trace->device() != newest.device() || trace->snapshot() != newest.snapshot() ||
           trace->nodes_before(SIZE_MAX).empty();
  });
  const std::shared_ptr<bool> needs_all_outputs = newest.needs_all_outputs;
  for (size_t i = 0; i < older.size(); ++i) {
    Trace& trace = *older[i];
    if (trace.needs_all_outputs != needs_all_outputs && older.size() - i < policy::kMostPinnedSteps)
      continue;
    *trace.needs_all_outputs = true;
    try {
      flush(lock, trace, trace.end());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): whoever reads them gets the error
    }
  }
}

void abandon(Trace& trace, Device& device, const Error& error) {
  if (trace.active()) undo_step(trace, error);
  abandon_collectives(trace, error);
  if (trace.is_anothers()) device.queue.post(error, trace.thread());
  trace.retire(trace.end(), Trace::Kind::Failed);
}

}  // namespace

void flush(Lock& lock, Trace& trace, size_t position) {
  const std::shared_ptr<Trace> alive = trace.shared_from_this();
  Device& device = Runtime::get().device(trace.device());
  std::optional<CollectivesTurn> turn;
  if (trace.has_collectives()) turn.emplace(lock, device);
  std::shared_ptr<Program> program;
  try {
    program = run(lock, trace, true, [&] { return trace.nodes_before(position); });
  } catch (const Error& error) {
    note_failure();
    await_turn(lock, device);
    if (error.kind() == Error::Kind::OutOfMemory && !is_of_a_launch(error))
      launch_earlier_steps(lock, trace, trace.nodes_before(position));
    abandon(trace, device, error);
    throw;
  }
  const std::shared_ptr<Trace> rest = trace.retire(position, Trace::Kind::Deferred);
  if (!program) return;
  if (rest) {
    rest->needs_all_outputs = program->needs_all_outputs;
    compute_kept_values(lock, *rest);
  }
  const Unlocked unlocked(lock);
  device.queue.throttle();
}

void flush_in_passing(Lock& lock, Trace& trace, size_t position) {
  try {
    flush(lock, trace, position);
  } catch (const Error& error) {
    if (!trace.is_anothers() || error.kind() == Error::Kind::Distributed) throw;
  }
}

void report_faults(int device_index, const pjrt::Buffer* wanted, uint64_t until) {
  Device& device = Runtime::get().device(device_index);
  try {
    device.queue.report(wanted, until);
  } catch (const FailedLaunch& error) {
    Lock lock = global_lock();
    const std::shared_ptr<Trace> trace = Trace::of_this_thread(device_index);
    std::optional<CollectivesTurn> turn;
    if (trace->has_collectives()) turn.emplace(lock, device);
    await_turn(lock, device);
    if (has_update_behind(*trace, error.number)) {
      trace->unverified_until = 0;
      abandon(*trace, device, error);
    }
    throw;
  }
}

void materialize_alone(Lock& lock, const ArrayRef& array) {
  const std::shared_ptr<Trace> trace = array->producer->trace->shared_from_this();
  run(lock, *trace, false, [&] { return ancestors({&array, 1}); });
}

void materialize(Lock& lock, const ArrayRef& array) {
  while (array->pending()) {
    const std::shared_ptr<Trace> trace = array->producer->trace->shared_from_this();
    if (trace->needs_all_outputs) *trace->needs_all_outputs = true;
    if (trace->kind() == Trace::Kind::Failed) {
      materialize_alone(lock, array);
    } else {
      flush(lock, *trace, trace->end());
    }
  }
}

}  // namespace torch_tpu::execution
