// Hands one compiled program to the plugin, and gives its outputs their buffers.
#include "execution/executor.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "execution/host_copies.h"
#include "execution/repadding.h"
#include "execution/schedule.h"
#include "execution/tiers.h"
#include "execution/verification.h"
#include "runtime/memory_pressure.h"
#include "runtime/runtime.h"
#include "trace/segment.h"
#include "trace/undo.h"

namespace torch_tpu::execution {
namespace {

// The inputs that the program would donate and that are still needed: outside the segment, or by an
// output that the program leaves pending. A copy in another padding is not donated either.
std::vector<int64_t> withheld(const Program& program, const Segment& segment,
                              std::span<PJRT_Buffer* const> arguments) {
  std::unordered_set<const Array*> needed;
  if (program.outputs != segment.outputs) {
    const auto stays_pending = [&](const Array* array) {
      return array->pending() && !std::ranges::binary_search(program.outputs, array->slot);
    };
    for (uint32_t index : segment.outputs) needed.insert(segment.values[index]);
    for (const Node* node : std::views::reverse(segment.nodes)) {
      if (std::ranges::any_of(node->results, [&](const Array* result) {
            return result != nullptr && needed.contains(result) && stays_pending(result);
          })) {
        needed.insert(node->operands.begin(), node->operands.end());
      }
    }
  }
  std::vector<int64_t> kept;
  for (int64_t index : program.code->donated) {
    const Array* input = segment.inputs[index];
    if (!Segment::is_private(*input) || needed.contains(input) ||
        arguments[index] != input->buffer.get())
      kept.push_back(index);
  }
  return kept;
}

// What one launch is given. It borrows the code's scalars, which a launch on another device would
// otherwise replace while the lock is away.
struct Arguments {
  Arguments(const Program& program, const Segment& segment, int device)
      : code(*program.code),
        loaded(code.loaded),
        tiers(code.tiers),
        scalars(std::exchange(code.scalars, {})),
        lengths(std::exchange(code.lengths, {})) {
    if (program.schedule) {
      inputs = std::vector<ArrayRef>(segment.inputs.begin(), segment.inputs.end());
      return;
    }
    buffers.reserve(code.source.arguments);
    for (Array* input : segment.inputs) {
      buffers.push_back(buffer_with(program.padding_of(buffers.size()), *input, device).get());
      if (input->repadded) copies.push_back(input->repadded);
    }
    if (!program.packing.uses().empty())
      buffers.push_back(scalars.on(device, program.packing.pack(segment.scalars)));
    if (program.fit && !program.fit->lengths.empty())
      buffers.push_back(lengths.on(device, program.fit->lengths));
    kept = withheld(program, segment, buffers);
    inputs = std::vector<ArrayRef>(segment.inputs.begin(),
                                   segment.inputs.end());  // after that has counted
  }
  Arguments(Arguments&&) = delete;
  ~Arguments() {
    code.scalars = std::move(scalars);
    code.lengths = std::move(lengths);
  }

  bool intact() const {
    return std::ranges::none_of(inputs, [](const auto& input) { return input->buffer.deleted(); });
  }

  // What the launch takes beyond them.
  int64_t bytes() const {
    int64_t total = loaded->memory.total() - loaded->memory.arguments;
    for (int64_t index : kept) total += inputs[index]->type->bytes();
    return total;
  }

  Code& code;
  std::shared_ptr<const LoadedProgram> loaded;  // its tier may change meanwhile
  Tiers tiers;
  ScalarBuffer scalars, lengths;
  std::vector<ArrayRef> inputs;
  std::vector<std::shared_ptr<Array::Repadded>> copies;
  std::vector<PJRT_Buffer*> buffers;
  std::vector<int64_t> kept;  // those that are not donated after all
};

// The plugin may block, and other ranks may be threads of this process, so the lock is given up.
// Meanwhile nothing else is launched on the device, and nothing is recorded in the trace.
class Launching {
 public:
  Launching(Lock& lock, Device& device, const Trace& trace) : device_(device) {
    device.launching = &trace;
    unlocked_.emplace(lock);
  }
  Launching(Launching&&) = delete;
  ~Launching() {
    unlocked_.reset();
    device_.launching = nullptr;
    device_.launched.notify_all();
  }

 private:
  Device& device_;
  std::optional<Unlocked> unlocked_;
};

struct Started : Schedule::Launched {
  bool made_room = false;
};

// Without the lock. It tries once more if memory runs out before any input has been taken.
Started start(const Program& program, const Arguments& arguments, int device, int launch_id) {
  const LoadedProgram& loaded = *arguments.loaded;
  const auto attempt = [&] {
    check_room(device, arguments.bytes());
    return loaded.executable.launch(Runtime::get().device(device).handle, arguments.buffers,
                                    arguments.kept,
                                    program.outputs.size() + (program.faults ? 1 : 0), launch_id);
  };
  try {
    return {{attempt()}};
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::OutOfMemory || !arguments.intact()) throw;
  }
  make_room(device, Holding::Nothing);
  return {{attempt()}, true};
}

// Without the lock. Once the ranks have met, it is too late to find that the quick code has no
// room.
ops::MissingTiers missing_tiers(const Arguments& arguments, int device) {
  const Tiers& tiers = arguments.tiers;
  if (!tiers.is_quick) return {};
  ops::MissingTiers missing{.quick = tiers.needs_final && !tiers.has_failed, .final = !tiers.ready};
  try {
    check_room(device, arguments.bytes());
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::OutOfMemory) throw;
    missing.quick = true;
  }
  return missing;
}

// The thread hears of the errors behind the inputs that other threads have made.
void inherit_faults(Queue& queue, const Segment& segment, ThreadId thread) {
  Provenance shared;
  for (const Array* input : segment.inputs) {
    const Provenance& source = input->provenance;
    if (source.thread != shared.thread || source.until > shared.until)
      queue.share(shared = source, thread);
  }
}

// The thread that hears of its faults. A backward pass that knows none is taken to be for the one
// that made its newest input.
ThreadId owner_of(const Segment& segment, const Trace& trace) {
  if (!trace.active()) return caller();
  if (trace.thread() != kAnyThread) return trace.thread();
  Provenance newest;
  for (const Array* input : segment.inputs) {
    if (input->provenance.until > newest.until) newest = input->provenance;
  }
  return newest.thread;
}

}  // namespace

Submitted submit(Lock& lock, Program& program, const Segment& segment, Trace& trace, size_t steps,
                 const Rendezvous& rendezvous) {
  Device& device = Runtime::get().device(trace.device());
  std::optional<Event> event;
  if (const uint64_t epoch = watcher().epoch; epoch != 0) {
    event = program.event("launch", segment.backward_end > 0);
    if (std::exchange(program.described_in, epoch) != epoch) {
      event->describe(to_graph(segment, program.outputs));
      event->kernels.assign(program.kernel_choices.begin(), program.kernel_choices.end());
    }
  }
  const ThreadId thread = owner_of(segment, trace);
  inherit_faults(device.queue, segment, thread);
  Arguments arguments(program, segment, trace.device());
  const std::vector<ArrayRef> outputs = segment.hold(program.outputs);
  const std::vector<Node*> pinned = segment.pinned();
  const bool awaits_update = program.faults && leaves_its_update(segment, trace);
  // The checks of a deferred trace have been reported once already.
  const bool checked = program.faults && trace.kind() != Trace::Kind::Deferred;
  const std::vector<bool> doubtful =
      doubtful_values(segment, checked && std::ssize(*program.faults) > program.step_faults);
  const bool has_guards = !segment.checked_writes.empty();
  const size_t earlier_end = end_of_earlier_steps(trace, segment.nodes);

  Started started;
  try {
    const Launching launching(lock, device, trace);
    std::optional<int> launch_id = 0;
    if (rendezvous) {
      ops::MissingTiers missing = missing_tiers(arguments, trace.device());
      launch_id = rendezvous(missing);
      if (!launch_id) return Submitted::No;
      if (missing.quick && missing.final) return Submitted::NeedsFinalCode;
      if (!missing.final && arguments.tiers.ready) arguments.loaded = arguments.tiers.ready;
    }
    if (!program.schedule) {
      started = start(program, arguments, trace.device(), *launch_id);
    } else if (auto parts =
                   program.schedule->launch(arguments.inputs, segment.scalars, trace.device())) {
      started = {std::move(*parts)};
    } else {
      return Submitted::NeedsOtherPlan;
    }
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::OutOfMemory && arguments.intact()) {
      if (arguments.tiers.is_quick && !arguments.tiers.has_failed && !rendezvous)
        return Submitted::NeedsFinalCode;
      if (program.schedule && !program.schedule->is_too_long) return Submitted::NeedsOtherPlan;
    }
    const auto failure = std::make_shared<Error>(
        error.kind(), str(*program.name, " could not be launched: ", error.what()));
    // With its inputs intact the work can stay pending. Otherwise nothing can compute it.
    if (!arguments.intact()) {
      for (Node* node : pinned) node->unpin();
      for (const ArrayRef& output : outputs) {
        if (output) output->resolve({}, failure);
      }
    }
    throw Error(*failure);
  }
  if (arguments.loaded == arguments.tiers.ready) switch_to_final_tier(*program.code);
  pjrt::LoadedExecutable::Launch& launched = started.launch;
  if (event) {
    report_when_done(launched.done, *program.name);
    report(std::move(*event));
  }
  const int64_t bytes = program.schedule ? started.peak_bytes : arguments.loaded->memory.total();
  if (bytes > device.largest_launch_bytes) device.largest_launch_bytes = bytes;

  Queue::Task task{.done = std::move(launched.done),
                   .name = program.name,
                   .faults = program.faults,
                   .audience = Audience(thread),
                   .step_faults = program.step_faults,
                   .earlier = std::move(started.earlier)};
  for (const auto& group : segment.groups) task.timeout = std::max(task.timeout, {group->timeout});
  if (checked) task.flag = std::move(launched.outputs.back());
  task.donated.reserve(program.code->donated.size());
  for (int64_t index : program.code->donated) {
    if (!std::ranges::binary_search(arguments.kept, index))
      task.donated.push_back(arguments.inputs[index]->give_up_buffer());
  }
  stats().donated_buffers += std::ssize(task.donated);

  // No guard covers the gradients that a later launch applies, an optimizer's first state, or the
  // rest of a step that is under way. One that has written nothing yet is undone by any fault.
  bool unguarded = false;
  steps = std::min(steps, trace.optimizer_steps.size());  // its thread may have ended one meanwhile
  for (const Trace::OptimizerStep& step : trace.optimizer_steps | std::views::take(steps)) {
    if (!step.has_ended || step.end > earlier_end) task.steps.push_back(step.ticket);
    unguarded |= step.makes_state || !step.has_ended;
    if (!step.has_ended && !has_guards) task.step_faults = INT32_MAX;
  }
  trace.optimizer_steps.erase(trace.optimizer_steps.begin(),
                              trace.optimizer_steps.begin() + static_cast<ptrdiff_t>(steps));
  unguarded |= awaits_update && task.steps.empty();
  const uint64_t until = device.queue.push(std::move(task));
  if (checked && unguarded) trace.unverified_until = until;

  for (Node* node : pinned) node->unpin();
  const auto fetched = trace.fetched.lock();
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i]) continue;
    if (fetched && fetched->size() < policy::kMostFetchedArrays &&
        is_worth_fetching(*outputs[i].get()))
      fetched->push_back(outputs[i]);
    if (program.fit) outputs[i]->padding = program.fit->outputs[i];
    if (program.schedule) outputs[i]->padding = started.paddings[i];
    outputs[i]->provenance = {thread, until};
    outputs[i]->doubtful = doubtful[program.outputs[i]];
    outputs[i]->resolve(std::move(launched.outputs[i]));
  }
  return started.made_room ? Submitted::AfterUnloadingPrograms : Submitted::Yes;
}

}  // namespace torch_tpu::execution
