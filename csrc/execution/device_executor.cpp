// The executor that compiles and launches. In a rehearsal its compiler asks libtpu first.
#include <unordered_set>

#include "base/interruption.h"
#include "execution/executor.h"
#include "execution/repadding.h"
#include "execution/tiers.h"
#include "runtime/memory_pressure.h"

namespace torch_tpu::execution {
namespace {

// XLA's message seldom says which op it refused, so each is tried alone.
std::string culprit(const graph::Graph& graph) {
  const Runtime& runtime = Runtime::get();
  std::unordered_set<Digest, Digest::Hash> tried;
  for (const graph::Node& node : graph.nodes) {
    const auto& operation = node.operation;
    if (!tried.insert(operation->digest).second) continue;
    ops::Translation translation(runtime.target());
    const hlo::Values results = lower_alone(*operation, translation);
    if (!runtime.compiler().refusal({translation.builder().text(results)}).empty())
      return operation->name;
  }
  return {};
}

// The CPU plugin would allocate whatever a program asks for, and have the process killed.
void check_memory(const Program& program, const Device& device) {
  const int64_t bytes = program.code->loaded->memory.total();
  require<Error::Kind::OutOfMemory>(bytes <= device.memory_bytes, *program.name, " needs ", bytes,
                                    " bytes, and the device has ", device.memory_bytes);
}

void compile(const Program& program, const graph::Graph& graph, const Device& device) {
  Code& code = *program.code;
  Event event = program.event("compile", std::ranges::any_of(graph.nodes, &graph::Node::backward));
  event.padded = program.fit.has_value();
  if (watching()) event.describe(graph);
  try {
    load_first_tier(code, program.weight >= policy::kFewestTieredOps && !program.is_part, device);
  } catch (const Error& error) {
    const bool by_an_op = error.kind() != Error::Kind::OutOfMemory && code.source.replicas.empty();
    const std::string op = by_an_op ? culprit(graph) : "";
    throw Error(error.kind(),
                str(op.empty() ? *program.name : op, " could not be compiled: ", error.what()));
  }
  report(std::move(event));
}

// Replicas in one process meet only if they run the very same executable.
std::shared_ptr<Code> shared_among_replicas(const std::shared_ptr<Code>& code) {
  static std::mutex mutex;
  static auto& all = *new std::unordered_map<Digest, std::weak_ptr<Code>, Digest::Hash>;
  const std::scoped_lock lock(mutex);
  std::erase_if(all, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Code>& known = all[code->digest];
  if (std::shared_ptr<Code> first = known.lock()) return first;
  known = code;
  return code;
}

class DeviceExecutor final : public Executor {
 public:
  const ops::Target& target() const override { return Runtime::get().target(); }
  Buckets* buckets() override { return &buckets_; }
  PartCache* parts() override { return &parts_; }
  std::function<void(Code&)> foresight() override {
    return has_tiers(false) ? &start_final_tier : nullptr;
  }

  void check_fits(const View& view, const Device& device) const override {
    require<Error::Kind::OutOfMemory>(
        view.storage->bytes() <= device.memory_bytes, "a tensor of shape ", view.sizes, " needs ",
        view.storage->bytes(), " bytes, and the device has ", device.memory_bytes);
  }

  void load(Program& program, const graph::Graph& graph, const Device& device) override {
    std::optional<Uninterrupted> shared;  // a signal's handler might need the same code
    if (!program.code->source.replicas.empty()) {
      program.code = shared_among_replicas(program.code);
      shared.emplace();
    }
    Code& code = *program.code;
    const std::scoped_lock lock(code.loading);
    if (code.is_loaded) return;
    compile(program, graph, device);
    check_memory(program, device);
    if (!code.tiers.is_quick) std::string().swap(code.source.text);
    code.is_loaded = true;
  }

  bool launch(Lock& lock, const std::shared_ptr<Program>& program, const Segment& segment,
              Trace& trace, size_t steps, const Rendezvous& rendezvous) override {
    if (!advance_tier(lock, *program, Runtime::get().device(trace.device())) ||
        await_moved_inputs(lock, *program, segment, trace.device()))
      return false;
    const Submitted submitted = submit(lock, *program, segment, trace, steps, rendezvous);
    if (submitted == Submitted::NeedsOtherPlan) programs.note_failed_in_parts(segment.key());
    if (submitted == Submitted::NeedsFinalCode) program->code->tiers.needs_final = true;
    if (submitted == Submitted::AfterUnloadingPrograms || submitted == Submitted::NeedsFinalCode)
      programs.insert(segment.key(), program);
    if (submitted != Submitted::Yes && submitted != Submitted::AfterUnloadingPrograms) return false;
    if (segment.is_lone_collective()) ++stats().unfused_collectives;
    programs.count_launch(*program);
    return true;
  }

  bool evaluate(const HostProgram& program, const Segment& segment, int device) override {
    return run_on_host(program, segment, device);
  }

 private:
  Buckets buckets_;
  PartCache parts_;
};

void unload_programs() {
  device_executor()->programs = {};
  device_executor()->buckets()->clear();
  device_executor()->parts()->clear();
}
[[maybe_unused]] const auto program_unloader = unloaders().emplace_back(unload_programs);

}  // namespace

// Neither is ever destroyed, since executables must not be destroyed after their plugin.
const std::shared_ptr<Executor>& device_executor() {
  static auto& executor = *new std::shared_ptr<Executor>(std::make_shared<DeviceExecutor>());
  return executor;
}

std::shared_ptr<Executor>& Executor::current() {
  static auto& executor = *new std::shared_ptr(device_executor());
  return executor;
}

void forget_programs() {
  const Lock lock = global_lock();
  unload_programs();
}

void forget_sizes() {
  const Lock lock = global_lock();
  device_executor()->programs.forget_sizes();
  device_executor()->buckets()->clear();
  device_executor()->parts()->clear();
}

}  // namespace torch_tpu::execution
