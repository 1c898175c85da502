#include "graph/launch.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <unordered_set>

#include "base/interruption.h"
#include "graph/mappings.h"
#include "graph/program.h"
#include "graph/runtime.h"
#include "graph/simulation.h"

namespace torch_tpu::graph {
namespace {

ProgramCache& programs() {
  static auto& cache = *new ProgramCache;  // executables must not be destroyed after their plugin
  return Simulation::current() == nullptr ? cache : Simulation::current()->programs();
}

// XLA's message seldom says which op it refused, so each is tried alone.
std::string culprit(const std::vector<std::shared_ptr<const ops::Operation>>& operations) {
  const Runtime& runtime = Runtime::get();
  std::unordered_set<Digest, Digest::Hash> tried;
  for (const auto& operation : operations) {
    if (tried.insert(operation->digest).second &&
        !runtime.compiler().accepts(text_of(*operation, runtime.target()))) {
      return operation->name;
    }
  }
  return {};
}

// The CPU plugin would allocate whatever a program asks for, and have the process killed.
void check_memory(Program& program, const Device& device) {
  try {
    program.memory_bytes = program.executable.executable().memory_use().total();
  } catch (const Error&) {
    return;  // the statistics are optional in PJRT
  }
  require<Error::Kind::OutOfMemory>(
      program.memory_bytes <= device.memory_bytes, "tpu out of memory: ", *program.name, " needs ",
      program.memory_bytes, " bytes, and the device has ", device.memory_bytes);
}

// Other threads may record meanwhile if `unlock` is set, and `cut` is then no longer valid.
void compile(Lock& lock, bool unlock, const Cut& cut, const Device& device) {
  const Runtime& runtime = Runtime::get();
  const Digest digest = cut.digests.back();
  if (const Simulation* simulation = Simulation::current()) {
    programs().insert(digest, std::make_shared<Program>(cut, simulation->target()));
    return;
  }
  const auto program = std::make_shared<Program>(cut, runtime.target());
  if (runtime.client().platform_name() == "cpu" && mappings_run_short(program->text))
    programs() = {};
  std::vector<std::shared_ptr<const ops::Operation>> operations;
  for (const Node* node : cut.nodes) operations.push_back(node->operation);
  {
    std::optional<Unlocked> unlocked;
    std::optional<Uninterrupted> uninterrupted;
    if (unlock) {
      unlocked.emplace(lock);
    } else {
      uninterrupted.emplace();
    }
    try {
      program->executable =
          runtime.compiler().compile(std::exchange(program->text, {}), program->argument_count);
    } catch (const Error& error) {
      const std::string op = error.kind() == Error::Kind::OutOfMemory ? "" : culprit(operations);
      throw Error(error.kind(),
                  str(op.empty() ? *program->name : op, " could not be compiled: ", error.what()));
    }
  }
  check_memory(*program, device);
  programs().insert(digest, program);
}

// The inputs that the program would donate and that are still needed: outside the cut, or by an
// output that the program leaves pending.
std::vector<int64_t> withheld(const Program& program, const Cut& cut) {
  std::unordered_set<const Array*> needed;
  if (program.outputs != cut.outputs) {
    const auto stays_pending = [&](const Array* array) {
      return array->pending() && !std::ranges::binary_search(program.outputs, array->slot);
    };
    for (uint32_t index : cut.outputs) needed.insert(cut.values[index]);
    for (const Node* node : std::views::reverse(cut.nodes)) {
      if (std::ranges::any_of(node->results, [&](const Array* result) {
            return result != nullptr && needed.contains(result) && stays_pending(result);
          })) {
        needed.insert(node->operands.begin(), node->operands.end());
      }
    }
  }
  std::vector<int64_t> kept;
  for (int64_t index : program.donated) {
    const Array* input = cut.inputs[index];
    if (!Cut::private_to_cut(*input) || needed.contains(input)) kept.push_back(index);
  }
  return kept;
}

PJRT_Buffer* scalar_buffer(Program& program, const Cut& cut, int device) {
  std::vector<uint32_t> words = program.packing.pack(cut.scalars);
  auto& last = program.last_scalars;
  if (last.device != device || last.words != words) {
    last.buffer =
        Runtime::get().upload(device, {hlo::DType::U32, {std::ssize(words)}}, words.data());
    last.words = std::move(words);
    last.device = device;
  }
  return last.buffer.get();
}

void launch(Program& program, const Cut& cut, const Trace& trace) {
  Device& device = Runtime::get().device(trace.device());
  std::vector<PJRT_Buffer*> arguments;
  arguments.reserve(program.argument_count);
  for (const Array* input : cut.inputs) arguments.push_back(input->buffer.get());
  if (!program.packing.uses().empty())
    arguments.push_back(scalar_buffer(program, cut, trace.device()));
  const std::vector<int64_t> kept = withheld(program, cut);

  pjrt::LoadedExecutable::Launch launched;
  try {
    launched = program.executable.launch(device.handle, arguments, kept,
                                         program.outputs.size() + (program.faults ? 1 : 0));
  } catch (const Error& error) {
    const auto failure = std::make_shared<Error>(
        error.kind(), str(*program.name, " could not be launched: ", error.what()));
    // With its inputs intact the work can stay pending. Otherwise nothing can compute it.
    if (std::ranges::any_of(cut.inputs,
                            [](const Array* input) { return input->buffer.deleted(); })) {
      for (const ArrayRef& output : cut.take(cut.outputs)) output->resolve({}, failure);
    }
    throw Error(*failure);
  }
  ++stats().launches;
  if (program.memory_bytes > device.largest_launch_bytes)
    device.largest_launch_bytes = program.memory_bytes;
  Queue::Task task{
      .done = std::move(launched.done), .name = program.name, .faults = program.faults};
  task.donated.reserve(program.donated.size());
  for (int64_t index : program.donated) {
    if (!std::ranges::binary_search(kept, index))
      task.donated.push_back(cut.inputs[index]->give_up_buffer());
  }
  stats().donated_buffers += std::ssize(task.donated);

  const std::vector<ArrayRef> outputs = cut.take(program.outputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i]) outputs[i]->resolve(std::move(launched.outputs[i]));
  }
  // The checks of a deferred trace have been reported once already.
  if (program.faults && trace.kind() != Trace::Kind::Deferred)
    task.flag = std::move(launched.outputs.back());
  device.queue.push(std::move(task));
}

// The first values of an optimizer's state. Computed apart, they leave the first step of training
// the same program as the second.
std::vector<ArrayRef> initial_state(const Cut& cut) {
  std::vector<ArrayRef> arrays;
  for (Array* value : cut.values) {
    if (value != nullptr && value->initial_state) arrays.emplace_back(value);
  }
  if (arrays.empty()) return {};
  std::unordered_set<uint64_t> surviving;
  for (uint32_t index : cut.outputs) surviving.insert(cut.values[index]->storage);
  std::erase_if(arrays, [&](const ArrayRef& array) { return !surviving.contains(array->storage); });
  return arrays;
}

// Where a training cut begins with a step that is compiled already, and goes on with metrics, say,
// the position at which that step ends.
std::optional<size_t> known_step_end(const Cut& cut) {
  for (size_t count = cut.nodes.size() - 1; count >= cut.backward_end; --count) {
    if (!programs().knows(cut.digests[count - 1])) continue;
    const Cut step({cut.nodes.begin(), cut.nodes.begin() + static_cast<ptrdiff_t>(count)});
    return programs().find(step) ? std::optional(cut.nodes[count]->position) : std::nullopt;
  }
  return std::nullopt;
}

// Launches the nodes that `select` gives, and returns the last program if there was one. It selects
// again after each compile, during which other threads may have changed the graph.
std::shared_ptr<Program> run(Lock& lock, Trace& trace,
                             const std::function<std::vector<Node*>()>& select) {
  bool compiled = false;
  bool try_known_step = trace.active();
  for (std::vector<Node*> nodes = select(); !nodes.empty(); nodes = select()) {
    const Cut cut(std::move(nodes));
    for (const Array* input : cut.inputs) check_usable(*input);
    const bool training = cut.backward_end > 0;
    if (const auto state = training ? initial_state(cut) : std::vector<ArrayRef>{};
        !state.empty()) {
      run(lock, trace, [&] { return ancestors(state); });
    } else if (const std::shared_ptr<Program> program = programs().find(cut)) {
      if (Simulation* simulation = Simulation::current()) {
        simulation->launch(program, cut);
      } else {
        launch(*program, cut, trace);
      }
      return program;
    } else if (training && std::exchange(try_known_step, false)) {
      if (const auto end = known_step_end(cut)) flush(lock, trace, *end);
    } else {
      // A second miss means that another thread keeps changing these nodes, so it has to wait.
      compile(lock, !std::exchange(compiled, true), cut, Runtime::get().device(trace.device()));
    }
  }
  return nullptr;
}

void throttle(Lock& lock, int device) {
  const Unlocked unlocked(lock);
  Runtime::get().device(device).queue.throttle();
}

}  // namespace

void flush(Lock& lock, Trace& trace, size_t position) {
  const std::shared_ptr<Trace> alive = trace.shared_from_this();
  std::shared_ptr<Program> program;
  try {
    program = run(lock, trace, [&] { return trace.nodes_before(position); });
  } catch (const Error&) {
    trace.retire(trace.end(), Trace::Kind::Failed);
    throw;
  }
  const std::shared_ptr<Trace> rest = trace.retire(position, Trace::Kind::Deferred);
  if (!program) return;
  if (rest) rest->regretted = program->regretted;
  throttle(lock, trace.device());
}

void materialize(Lock& lock, const ArrayRef& array) {
  while (array->pending()) {
    const std::shared_ptr<Trace> trace = array->producer->trace->shared_from_this();
    if (trace->regretted) *trace->regretted = true;
    if (trace->kind() == Trace::Kind::Failed) {
      run(lock, *trace, [&] { return ancestors({&array, 1}); });
    } else {
      flush(lock, *trace, trace->end());
    }
  }
}

}  // namespace torch_tpu::graph
