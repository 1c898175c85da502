#include "execution/preparation.h"

#include "graph/pipeline.h"
#include "ops/kernels.h"
#include "trace/segment.h"

namespace torch_tpu::execution {
namespace {

// All that is needed once the lock is given up.
struct Job {
  std::shared_ptr<Executor> executor;
  std::shared_ptr<Program> program;
  graph::Graph graph;
  KnownScalars known_scalars;
  Buckets* buckets = nullptr;  // null for exact code
  Buckets::Request request;
  bool may_split = false;
};

// With the outputs of a sibling it has that one's structure, and can join its bucket.
std::shared_ptr<Program> new_program(ProgramCache& programs, const Segment& segment) {
  if (const std::shared_ptr<Program> sibling = programs.sibling(segment)) {
    auto program = std::make_shared<Program>(segment, sibling->outputs);
    program->needs_all_outputs = sibling->needs_all_outputs;
    if (program->serves(segment)) return program;
  }
  return std::make_shared<Program>(segment, segment.outputs);
}

// Gives the program its code, unless it is to be split.
Buckets::Verdict translate(const Job& job, const graph::Graph& graph,
                           const std::map<std::string, std::string>& refusals) {
  Program& program = *job.program;
  const ops::Target& target = job.executor->target();
  const Purpose purpose = job.executor->purpose();
  graph::Lowered lowered(graph, target, job.known_scalars, [&](const std::string& kind) {
    return refusals.contains(kind) ? refusals.at(kind)
                                   : Runtime::get().kernels().obstacle(kind, target, purpose);
  });
  program.packing = lowered.translation.packing();
  program.assumed = lowered.translation.assumed();
  program.kernel_choices = lowered.translation.kernel_choices();
  program.step_faults = lowered.step_faults;
  if (const std::vector<Error>& faults = lowered.translation.faults(); !faults.empty())
    program.faults = std::make_shared<std::vector<Error>>(faults);

  Buckets::Verdict verdict;
  // What waits on the host between two programs could not be padded anew.
  if (job.buckets != nullptr && (!target.has_host_memory || graph.on_host().empty()))
    verdict = job.buckets->place(job.graph, lowered, program, job.request);
  if (!job.may_split) verdict.splits.clear();
  if (program.code || !verdict.splits.empty()) return verdict;
  program.code = std::make_shared<Code>(lowered.translation, lowered.results, lowered.donations,
                                        graph.mesh, purpose);
  return verdict;
}

// The same, with the reference in place of each kind of kernel that is refused.
Buckets::Verdict translate(const Job& job) {
  const graph::Graph graph = graph::run_passes(job.graph, Runtime::get().dump_dir());
  std::map<std::string, std::string> refusals;
  while (true) {
    try {
      return translate(job, graph, refusals);
    } catch (const ops::KernelRefused& refused) {
      refusals[refused.kind] = refused.what();
      if (refused.is_fault)
        kernel_maker().warn(
            str("Plain XLA, which is slower, stands in for ", refused.kind, ": ", refused.what()));
    }
  }
}

// With neither a program nor splits, padding has made it too large.
Prepared build(const Job& job, const Device& device) {
  const Buckets::Verdict verdict = translate(job);
  if (!verdict.splits.empty()) return {.splits = verdict.splits};
  try {
    job.executor->load(*job.program, job.graph, device);
  } catch (const Error& error) {
    if (!job.program->fit || error.kind() != Error::Kind::OutOfMemory) throw;
    return {};
  }
  if (verdict.keep) verdict.keep();
  return {.has_program = true};
}

std::shared_ptr<Program> build_part(const std::shared_ptr<Executor>& executor, graph::Graph graph,
                                    const Digest* family, const Device& device) {
  Job job{
      .executor = executor,
      .program = std::make_shared<Program>(graph),
      .graph = std::move(graph),
      .buckets = family == nullptr ? nullptr : executor->buckets(),
      .request = {.sizes_are_changing = true, .purpose = executor->purpose(), .family = family}};
  if (build(job, device).has_program) return job.program;
  return build_part(executor, std::move(job.graph), nullptr, device);
}

Prepared prepare_in_parts(Lock& lock, const Segment& segment, const Settling::Judgement& judgement,
                          const Device& device) {
  const std::shared_ptr<Executor> executor = Executor::current();
  PartCache& parts = *executor->parts();
  const Digest digest = segment.digests.back();
  const uint64_t epoch = parts.epoch();
  const auto program = std::make_shared<Program>(segment, segment.outputs);
  program->code = std::make_shared<Code>();
  program->may_settle = !executor->programs.settling.has_settled(program->shapeless_hash);
  graph::Graph graph = to_graph(segment, segment.outputs);
  try {
    const Unlocked unlocked(lock);
    program->schedule =
        parts.schedule(std::move(graph), judgement, [&](graph::Graph part, const Digest* family) {
          return build_part(executor, std::move(part), family, device);
        });
  } catch (const Error& error) {
    // The whole may update in place, or never store a value that is too large.
    if (error.kind() != Error::Kind::OutOfMemory || judgement.verdict == Settling::Verdict::TooLong)
      throw;
    executor->programs.note_failed_in_parts(digest);
    return {};
  }
  if (parts.epoch() != epoch) executor->programs.forget_schedules();
  executor->programs.insert(digest, program);
  return {.has_program = true};
}

// Parts round differently from a whole program, and the ranks of a job must keep equal weights.
bool may_be_in_parts(Executor& executor, const Segment& segment) {
  return executor.parts() != nullptr && !shapes_are_fixed() &&
         !(has_process_group() && segment.updates_parameters());
}

}  // namespace

Prepared prepare(Lock& lock, const Segment& segment, const Device& device, bool may_split) {
  const std::shared_ptr<Executor> executor = Executor::current();
  ProgramCache& programs = executor->programs;
  const Digest digest = segment.digests.back();
  if (may_be_in_parts(*executor, segment)) {
    const Settling::Judgement judgement = programs.settling.judge(segment);
    const bool has_failed = programs.take_failure_in_parts(digest);
    if (judgement.verdict != Settling::Verdict::Whole && !has_failed)
      return prepare_in_parts(lock, segment, judgement, device);
    // Halving soon leaves the check that has failed in a program that is short enough.
    if (judgement.verdict == Settling::Verdict::TooLong && may_split)
      return {.splits = {segment.nodes[segment.nodes.size() / 2]->position}};
  }
  const std::shared_ptr<Program> program = new_program(programs, segment);
  const bool exact = shapes_are_fixed() || programs.deserves_exact_code(segment);
  const Job job{.executor = executor,
                .program = program,
                .graph = to_graph(segment, program->outputs),
                .known_scalars = programs.may_assume(segment)
                                     ? KnownScalars(segment.scalars.begin(), segment.scalars.end())
                                     : KnownScalars{},
                .buckets = exact ? nullptr : executor->buckets(),
                .request = {.sizes_are_changing = programs.sizes_are_changing(),
                            .foresee = executor->foresight(),
                            .purpose = executor->purpose()},
                .may_split = may_split};
  Prepared prepared;
  {
    const Unlocked unlocked(lock);
    prepared = build(job, device);
  }
  if (prepared.has_program) {
    programs.insert(digest, program);
    programs.settling.note_whole(*program);
  } else if (prepared.splits.empty()) {
    programs.note_too_large_to_pad(digest);
  }
  return prepared;
}

// Each rank chooses its own bucket. They choose alike, since a family has only programs that all of
// them have made, and they compare their code before a launch.
bool prepare_jointly(Lock& lock, const Segment& segment, const Device& device, Terms terms,
                     bool may_pad) {
  const std::shared_ptr<Executor> executor = Executor::current();
  const Digest key = segment.key(), family = segment.joint_family();
  Job job{.executor = executor,
          .program = std::make_shared<Program>(segment, terms.outputs),
          .graph = to_graph(segment, std::move(terms.outputs)),
          .known_scalars = std::move(terms.known_scalars),
          .buckets = may_pad && !shapes_are_fixed() ? executor->buckets() : nullptr,
          .request = {.purpose = executor->purpose(), .family = &family},
          .may_split = true};
  job.graph.mesh = std::move(terms.mesh);
  {
    const Unlocked unlocked(lock);
    if (!build(job, device).has_program) return false;
  }
  executor->programs.insert(key, job.program);
  return true;
}

}  // namespace torch_tpu::execution
