#include "execution/settling.h"

#include <algorithm>
#include <map>
#include <unordered_set>

namespace torch_tpu::execution {
namespace {

template <typename T>
void make_set(std::vector<T>& values) {
  std::ranges::sort(values);
  values.erase(std::ranges::unique(values).begin(), values.end());
}

struct Census {
  explicit Census(const Segment& segment) {
    std::unordered_set<uint64_t> seen;
    for (const Node* node : segment.nodes) {
      const ops::Operation& operation = *node->operation;
      uses_host_memory |= operation.offloads || operation.reloads;
      if (!seen.insert(operation.digest.high).second) continue;
      const hlo::Type& result = operation.results[0];
      kinds.push_back(Digest()
                          .add(operation.name)
                          .add(static_cast<uint64_t>(result.dtype))
                          .add(result.rank())
                          .high);
      std::ranges::copy(operation.sizes(), std::back_inserter(sizes));
    }
    repeats = segment.nodes.size() / seen.size();
    make_set(kinds);
    make_set(sizes);
  }

  std::vector<uint64_t> kinds;
  hlo::Dims sizes;
  size_t repeats = 0;  // how often an operation comes, on average
  bool uses_host_memory = false;
};

// A stack of layers is no such loop: each layer has weights of its own.
bool is_unrolled_loop(const Segment& segment, const Census& census) {
  if (segment.nodes.size() < policy::kLongProgram || census.repeats < policy::kFewestTrips)
    return false;
  size_t lasting = 0;
  for (const Array* input : segment.inputs) {
    if (input->superseded && input->uses >= 2 * policy::kFewestTrips) return true;
    if (input->superseded || !Segment::is_private(*input)) ++lasting;
  }
  return segment.nodes.size() >= policy::kFewestTrips * lasting;
}

bool has_too_many_results(const Segment& segment, const Census& census) {
  return segment.outputs.size() >= policy::kManyResults &&
         census.repeats >= policy::kFewestRepeats && segment.training_end == 0 &&
         !segment.updates_parameters();
}

bool resemble(const std::vector<uint64_t>& a, const std::vector<uint64_t>& b) {
  const auto shared = static_cast<double>(
      std::ranges::count_if(a, [&](uint64_t kind) { return std::ranges::binary_search(b, kind); }));
  return shared >= policy::kResemblance * (static_cast<double>(a.size() + b.size()) - shared);
}

}  // namespace

std::atomic<Choice>& parting() {
  static std::atomic choice = Choice::AsNeeded;
  return choice;
}

hlo::Dims Settling::Loop::steady_sizes() const {
  hlo::Dims steady;
  std::map<int64_t, size_t> counts;
  for (const Step& step : steps) {
    for (int64_t size : step.sizes) ++counts[size];
  }
  for (const auto& [size, count] : counts) {
    if (2 * count > steps.size()) steady.push_back(size);
  }
  return steady;
}

bool Settling::Loop::keeps_changing() const {
  const auto ran_once = [](const Step& step) { return step.launches && *step.launches == 1; };
  return std::ranges::count_if(steps, ran_once) >= policy::kMostOneOffs;
}

Settling::Loop& Settling::loop_of(std::vector<uint64_t> kinds) {
  const auto found =
      std::ranges::find_if(loops_, [&](const Loop& loop) { return resemble(loop.kinds, kinds); });
  if (found == loops_.end()) {
    if (loops_.size() == policy::kFollowedLoops) loops_.pop_back();
    loops_.emplace_front();
  } else {
    std::rotate(loops_.begin(), found, found + 1);
  }
  Loop& loop = loops_.front();
  if (kinds.size() > loop.kinds.size()) loop.kinds = std::move(kinds);
  return loop;
}

Settling::Judgement Settling::judge(const Segment& segment) {
  if (parting() == Choice::Never) return {};
  Census census(segment);
  if (census.uses_host_memory) return {};
  if (parting() == Choice::Always) return {Verdict::Changing, std::move(census.sizes)};
  if (segment.nodes.size() + segment.inputs.size() < policy::kFewestPartedValues) return {};

  const Digest& hash = segment.shapeless_hashes().back();
  Loop& loop = loop_of(std::move(census.kinds));
  if (!loop.is_changing && loop.keeps_changing()) {
    loop.is_changing = true;
    // If one of them comes again, that is chance.
    for (const Step& step : loop.steps) {
      if (const auto code = step.code.lock()) code->tiers.put_off();
    }
  }
  if (loop.steps.size() == policy::kFollowedSteps) loop.steps.pop_front();
  loop.steps.push_back({hash, std::move(census.sizes)});

  if (is_unrolled_loop(segment, census)) return {Verdict::TooLong, loop.steady_sizes()};
  if (has_settled(hash)) return {};
  if (has_too_many_results(segment, census)) return {Verdict::TooLong, loop.steady_sizes()};
  return loop.is_changing ? Judgement{Verdict::Changing, loop.steady_sizes()} : Judgement{};
}

void Settling::note_whole(const Program& program) {
  for (Loop& loop : loops_) {
    const auto step = std::ranges::find(loop.steps, program.shapeless_hash, &Step::shapeless_hash);
    if (step == loop.steps.end()) continue;
    step->launches = program.family_launches;
    step->code = program.code;
  }
}

void Settling::count_launch(const Digest& shapeless_hash) {
  Visits& visits = visits_[shapeless_hash];
  if (visits.recent++ == 0) visits.since = launches_;
  ++launches_;
  streak_ = std::exchange(last_launched_, shapeless_hash) == shapeless_hash ? streak_ + 1 : 1;
  visits.settled |= ++visits.total >= policy::kManyLaunches || streak_ >= policy::kSettlingStreak;
  if (visits.recent < policy::kSettlingLaunches) return;
  visits.settled |= launches_ - visits.since <= 3 * std::exchange(visits.recent, 0);
}

bool Settling::has_settled(const Digest& shapeless_hash) {
  const Visits* visits = visits_.find(shapeless_hash);
  return visits != nullptr && visits->settled && parting() != Choice::Always;
}

}  // namespace torch_tpu::execution
