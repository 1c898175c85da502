#include "graph/preparation.h"

#include <unordered_set>

#include "base/interruption.h"
#include "base/policy.h"
#include "graph/buckets.h"
#include "graph/events.h"
#include "graph/mappings.h"
#include "graph/simulation.h"
#include "ops/collectives.h"

namespace torch_tpu::graph {
namespace {

using Operations = std::vector<std::shared_ptr<const ops::Operation>>;

struct Caches {
  ProgramCache programs;
  Buckets buckets;
  Memo<bool> too_large_to_pad{policy::kFollowedPrograms};
};

Caches& caches() {
  static auto& all = *new Caches;  // executables must not be destroyed after their plugin
  return all;
}

ProgramCache& programs() {
  return Simulation::current() == nullptr ? caches().programs : Simulation::current()->programs();
}

// XLA's message seldom says which op it refused, so each is tried alone.
std::string culprit(const Operations& operations) {
  const Runtime& runtime = Runtime::get();
  std::unordered_set<Digest, Digest::Hash> tried;
  for (const auto& operation : operations) {
    if (!tried.insert(operation->digest).second) continue;
    ops::Translation translation(runtime.target());
    const hlo::Values results = lower_alone(*operation, translation);
    if (!runtime.compiler().accepts(translation.builder().text(results))) return operation->name;
  }
  return {};
}

// The CPU plugin would allocate whatever a program asks for, and have the process killed.
void check_memory(const Program& program, const Device& device) {
  const int64_t bytes = program.code->loaded->memory.total();
  require<Error::Kind::OutOfMemory>(bytes <= device.memory_bytes, *program.name, " needs ", bytes,
                                    " bytes, and the device has ", device.memory_bytes);
}

void compile(Lock& lock, bool unlock, const Program& program, const Cut& cut,
             const Device& device) {
  const Runtime& runtime = Runtime::get();
  Code& code = *program.code;
  if (runtime.client().platform_name() == "cpu" && mappings_run_short(code.source.text))
    caches() = {};
  Operations operations;
  for (const Node* node : cut.nodes) operations.push_back(node->operation);
  Event event = Event::of("compile", *program.name, cut, watching());
  event.padded = program.fit.has_value();
  std::optional<Unlocked> unlocked;
  std::optional<Uninterrupted> uninterrupted;
  if (unlock) {
    unlocked.emplace(lock);
  } else {
    uninterrupted.emplace();
  }
  try {
    code.loaded = runtime.compiler().compile(
        {std::exchange(code.source.text, {}), code.source.arguments, code.source.replicas});
  } catch (const Error& error) {
    const std::string op = error.kind() == Error::Kind::OutOfMemory || !code.source.replicas.empty()
                               ? ""
                               : culprit(operations);
    throw Error(error.kind(),
                str(op.empty() ? *program.name : op, " could not be compiled: ", error.what()));
  }
  report(std::move(event));
  check_memory(program, device);
}

// Replicas in one process meet only if they run the very same executable.
std::shared_ptr<Code> shared_among_replicas(std::shared_ptr<Code> code, const ops::Peers& peers) {
  static auto& all = *new std::unordered_map<Digest, std::weak_ptr<Code>, Digest::Hash>;
  code->source.replicas = peers.devices;
  code->digest = Digest().add(code->source.text).add(peers.devices);
  if (Simulation::current() != nullptr) return code;
  std::erase_if(all, [](const auto& entry) { return entry.second.expired(); });
  return all.try_emplace(code->digest, code).first->second.lock();
}

}  // namespace

std::shared_ptr<Program> find_program(const Cut& cut) {
  std::shared_ptr<Program> program = programs().find(cut);
  return program && Buckets::outdated(*program) ? nullptr : program;
}

void count_launch(Program& program) {
  ++stats().launches;
  caches().buckets.count(program);
}

void unload_programs() { caches() = {}; }

void keep_program(const Cut& cut, std::shared_ptr<Program> program) {
  programs().insert(cut.digests.back(), std::move(program));
}

void forget_programs() {
  const Lock lock = lock_graph();
  unload_programs();
}

void forget_sizes() {
  const Lock lock = lock_graph();
  caches().buckets = {};
  caches().programs.forget_padded();
}

std::optional<size_t> known_step_end(const Cut& cut) {
  const std::vector<Digest> forms = cut.forms();
  Buckets& buckets = caches().buckets;
  const bool padding = Simulation::current() == nullptr;
  for (size_t count = cut.nodes.size() - 1; count >= cut.backward_end; --count) {
    const Digest& form = forms[count - 1];
    if (!programs().knows(cut.digests[count - 1]) && !(padding && buckets.knows(form))) continue;
    const Cut step({cut.nodes.begin(), cut.nodes.begin() + static_cast<ptrdiff_t>(count)});
    const bool known = programs().find(step) || (padding && buckets.sibling(step, form));
    return known ? std::optional(cut.nodes[count]->position) : std::nullopt;
  }
  return std::nullopt;
}

std::vector<size_t> prepare(Lock& lock, const Cut& cut, const Device& device, Preparation how) {
  const Digest digest = cut.digests.back();
  const Digest form = cut.forms().back();
  const Simulation* simulation = Simulation::current();
  const std::shared_ptr<Program> outdated = programs().find(cut);
  const bool may_pad = simulation == nullptr && !cut.peers &&
                       !(outdated && outdated->fit && outdated->fit->settled) &&
                       caches().too_large_to_pad.find(digest) == nullptr;
  const ops::Target& target =
      simulation == nullptr ? Runtime::get().target() : simulation->target();
  std::unique_ptr<Lowered> lowered;
  std::shared_ptr<Program> program;
  if (const auto sibling = simulation == nullptr ? caches().buckets.sibling(cut, form) : nullptr) {
    lowered = std::make_unique<Lowered>(cut, sibling->outputs, target);
    program = std::make_shared<Program>(cut, *lowered);
    program->needs_all_outputs = sibling->needs_all_outputs;
  }
  if (!program || !program->serves(cut)) {
    lowered = std::make_unique<Lowered>(cut, cut.outputs, target);
    program = std::make_shared<Program>(cut, *lowered);
  }

  Buckets::Verdict verdict;
  if (may_pad) verdict = caches().buckets.place(cut, form, *lowered, *program);
  if (how.may_split && !verdict.cuts.empty()) {
    for (size_t& each : verdict.cuts) each = cut.nodes[each]->position;
    return verdict.cuts;
  }
  if (!program->code) {
    program->code = std::make_shared<Code>(lowered->translation.builder(), lowered->results,
                                           lowered->donations);
    if (cut.peers) program->code = shared_among_replicas(program->code, *cut.peers);
  }
  try {
    if (simulation == nullptr && !program->code->loaded) {
      compile(lock, how.may_unlock && !cut.peers, *program, cut, device);
    }
  } catch (const Error& error) {
    if (!program->fit || error.kind() != Error::Kind::OutOfMemory) throw;
    caches().too_large_to_pad.insert(digest, true);
    return {};
  }
  if (verdict.keep) verdict.keep();
  if (program->fit) caches().buckets.add_sibling(form, program);
  programs().insert(digest, program);
  return {};
}

}  // namespace torch_tpu::graph
