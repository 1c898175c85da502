#include "execution/program_cache.h"

#include "runtime/runtime.h"

namespace torch_tpu::execution {
namespace {

bool assumptions_hold(const std::map<uint32_t, ops::Number>& assumed, const Segment& segment) {
  return std::ranges::all_of(assumed, [&](const auto& entry) {
    return entry.first < segment.scalars.size() && segment.scalars[entry.first] == entry.second;
  });
}

}  // namespace

std::shared_ptr<Program> Variants::find(const Segment& segment, bool only_outputs) const {
  const auto holds = [&](const Program& program) {
    return only_outputs || assumptions_hold(program.assumed, segment);
  };
  for (const auto& program : programs_) {
    if (program->outputs == segment.outputs && holds(*program)) return program;
  }
  for (const auto& program : programs_) {
    if (program->serves(segment) && holds(*program)) return program;
  }
  return nullptr;
}

void Variants::insert(std::shared_ptr<Program> program) {
  std::erase_if(programs_, [&](const auto& other) {
    return other->outputs == program->outputs && other->assumed == program->assumed;
  });
  if (programs_.size() == policy::kProgramVariants) programs_.pop_back();
  programs_.insert(programs_.begin(), std::move(program));
}

std::shared_ptr<Program> ProgramCache::find(const Segment& segment) {
  for (Memo<Variants>* memo : {&exact_, &padded_}) {
    const Variants* variants = memo->find(segment.key());
    if (auto program = variants == nullptr ? nullptr : variants->find(segment)) return program;
  }
  const InParts* parts = in_parts_.find(segment.key());
  const bool serves =
      parts != nullptr && parts->program && parts->program->outputs == segment.outputs;
  return serves ? parts->program : nullptr;
}

bool ProgramCache::take_failure_in_parts(const Digest& digest) {
  InParts* parts = in_parts_.find(digest);
  return parts != nullptr && std::exchange(parts->has_failed, false);
}

std::shared_ptr<Program> ProgramCache::sibling(const Segment& segment) {
  const Variants* variants = siblings_.find(segment.shapeless_hashes().back());
  return variants == nullptr ? nullptr : variants->find(segment, true);
}

bool ProgramCache::may_assume(const Segment& segment) {
  const auto* made = assumptions_.find(segment.shapeless_hashes().back());
  const auto holds = [&](const auto& assumed) { return assumptions_hold(assumed, segment); };
  return made == nullptr || made->size() < policy::kMostAssumptions ||
         std::ranges::any_of(*made, holds);
}

std::optional<size_t> ProgramCache::known_step_end(const Segment& segment) {
  const std::vector<Node*>& nodes = segment.nodes;
  for (size_t count = nodes.size() - 1; count >= segment.backward_end; --count) {
    if (exact_.find(segment.digests[count - 1]) == nullptr &&
        siblings_.find(segment.shapeless_hashes()[count - 1]) == nullptr) {
      continue;
    }
    const Segment step({nodes.begin(), nodes.begin() + static_cast<ptrdiff_t>(count)});
    return find(step) || sibling(step) ? std::optional(nodes[count]->position) : std::nullopt;
  }
  return std::nullopt;
}

void ProgramCache::insert(const Digest& digest, const std::shared_ptr<Program>& program) {
  if (program->schedule) {
    in_parts_[digest] = {program};
    return;
  }
  if (!program->assumed.empty()) {
    auto& made = assumptions_[program->shapeless_hash];
    if (std::ranges::find(made, program->assumed) == made.end()) made.push_back(program->assumed);
  }
  // All ranks must pick the same, whichever outputs each needs.
  if (!program->code->source.replicas.empty()) {
    exact_.erase(digest);
    padded_.erase(digest);
  } else if (program->fit) {
    siblings_[program->shapeless_hash].insert(program);
  }
  (program->fit ? padded_ : exact_)[digest].insert(program);
}

void ProgramCache::count_launch(Program& program) {
  bookkeeping.note_launch(program);
  if (program.schedule) {
    ++stats().parted_programs;
    settling.count_launch(program.shapeless_hash);
    return;
  }
  ++stats().launches;
  exact_launches_in_a_row_ = program.fit ? 0 : exact_launches_in_a_row_ + 1;
  const int64_t before = (*program.family_launches)++;
  if (!program.fit) return;
  Fit& fit = *program.fit;
  ++stats().padded_launches;
  stats().useful_flops += fit.useful_work;
  stats().padding_flops += fit.padding_work;
  if (fit.launches == 0) fit.family_launches_before = before;
  if (++fit.launches < policy::kFrequentLaunches) return;
  fit.settled = before - fit.family_launches_before < 2 * std::exchange(fit.launches, 0);
}

bool ProgramCache::outdated(const Program& program) {
  if (program.schedule) return program.may_settle && settling.has_settled(program.shapeless_hash);
  return program.fit &&
         (program.fit->settled ||
          (program.fit->is_loose && *program.family_launches >= policy::kFrequentLaunches));
}

bool ProgramCache::deserves_exact_code(const Segment& segment) {
  const std::shared_ptr<Program> padded = find(segment);
  return (padded && padded->fit && padded->fit->settled) ||
         too_large_to_pad_.find(segment.digests.back()) != nullptr;
}

std::vector<graph::Slot> ProgramCache::joint_outputs(const Segment& segment) {
  for (Memo<Variants>* memo : {&exact_, &padded_}) {
    if (const Variants* variants = memo->find(segment.key())) return variants->latest().outputs;
  }
  return {};
}

void ProgramCache::forget_sizes() {
  padded_.clear();
  siblings_.clear();
  in_parts_.clear();
  settling = {};
  bookkeeping = {};
  exact_launches_in_a_row_ = policy::kSteadyLaunches;
}

}  // namespace torch_tpu::execution
