#include "execution/part_cache.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "graph/pipeline.h"
#include "runtime/runtime.h"

namespace torch_tpu::execution {
namespace {

using graph::Graph, graph::Run, graph::Slot;

constexpr int64_t kAnySize = -1;

bool changes(int64_t size, const hlo::Dims& steady_sizes) {
  return size > 1 && !std::ranges::binary_search(steady_sizes, size);
}

std::shared_ptr<const Part> make_part(Graph graph, const Digest* family,
                                      const PartCache::Compile& compile) {
  const auto part = std::make_shared<Part>();
  for (const graph::Input& input : graph.inputs) part->inputs.push_back(input.type);
  part->program = compile(std::move(graph), family);
  return part;
}

void add_step(Schedule& schedule, const Graph& graph, const Run& run, size_t begin,
              std::shared_ptr<const Part> part) {
  const auto number = [&](Slot slot) {
    const size_t value = graph::is_input(slot) ? slot & ~graph::kInput : graph.inputs.size() + slot;
    schedule.last_steps[value] = schedule.steps.size();
    return value;
  };
  Schedule::Step step;
  step.inputs.reserve(run.inputs().size());
  for (Slot input : run.inputs()) step.inputs.push_back(number(input));
  for (Slot place : part->program->outputs) step.outputs.push_back(number(run.results()[place]));
  for (const graph::Node& node : std::span(graph.nodes).subspan(begin, run.end() - begin))
    step.scalars.insert(step.scalars.end(), node.scalars.begin(), node.scalars.end());
  step.part = std::move(part);
  schedule.steps.push_back(std::move(step));
}

}  // namespace

void PartCache::clear() {
  const std::scoped_lock lock(mutex_);
  exact_.clear();
  padded_.clear();
  patterns_.clear();
  repeats_.clear();
  repeat_count_ = 0;
  samples_.clear();
}

std::shared_ptr<const Part> PartCache::find_single(const Digest& digest) {
  for (auto* memo : {&exact_, &padded_}) {
    if (const auto* part = memo->find(digest)) return *part;
  }
  return nullptr;
}

std::vector<PartCache::Piece> PartCache::cut(const Graph& graph) {
  const std::scoped_lock lock(mutex_);
  Run run(graph);
  std::vector<Piece> pieces;
  for (size_t begin = 0; begin < graph.nodes.size(); begin = pieces.back().end) {
    Digest digest = run.cover(begin, begin + 1);
    Piece longest{begin, begin + 1, find_single(digest)};
    for (auto found = repeats_.find(digest); found != repeats_.end();
         found = repeats_.find(digest)) {
      const std::shared_ptr<const Part>& part = found->second;
      if (part && std::ranges::includes(part->program->outputs, run.needed()))
        longest = {begin, run.end(), part};
      if (run.end() == graph.nodes.size()) break;
      digest = run.extend();
    }
    pieces.push_back(std::move(longest));
  }
  return pieces;
}

// Layers of several widths are no size that changes, and their weights must not be padded. So only
// ops that agree in all their steady sizes share code.
std::optional<Digest> PartCache::family_of(const Graph& single, const hlo::Dims& steady_sizes) {
  const ops::Operation& operation = *single.nodes[0].operation;
  Digest family = Digest().add(operation.shapeless_hash);
  hlo::Dims sizes = operation.sizes();
  const std::scoped_lock lock(mutex_);
  std::vector<hlo::Dims>& patterns = patterns_[family];
  const auto fits = [](int64_t wanted, int64_t size) {
    return wanted == size || (wanted == kAnySize && size > 1);
  };
  for (const hlo::Dims& pattern : patterns) {
    if (std::ranges::equal(pattern, sizes, fits)) return family.add(pattern);
  }
  std::ranges::replace_if(
      sizes, [&](int64_t size) { return changes(size, steady_sizes); }, kAnySize);
  if (std::ranges::find(sizes, kAnySize) == sizes.end()) return std::nullopt;
  if (patterns.size() == policy::kFollowedPrograms) patterns.clear();
  return family.add(patterns.emplace_back(std::move(sizes)));
}

std::shared_ptr<const Part> PartCache::add_single(Run& run, size_t node,
                                                  const hlo::Dims& steady_sizes,
                                                  const Compile& compile) {
  const Digest digest = run.cover(node, node + 1);
  if (const std::scoped_lock lock(mutex_); auto part = find_single(digest)) return part;
  std::vector<Slot> outputs(run.results().size());
  std::iota(outputs.begin(), outputs.end(), 0);
  Graph single = run.graph(std::move(outputs));
  const std::optional<Digest> family = family_of(single, steady_sizes);
  const auto part = make_part(std::move(single), family ? &*family : nullptr, compile);
  const std::scoped_lock lock(mutex_);
  return (part->program->fit ? padded_ : exact_).insert(digest, part);
}

void PartCache::learn(std::span<const Graph* const> samples, const hlo::Dims& steady_sizes,
                      const Compile& compile) {
  const auto is_steady = [&](const ops::Operation& operation) {
    return std::ranges::none_of(operation.sizes(),
                                [&](int64_t size) { return changes(size, steady_sizes); });
  };
  std::vector<Graph> found = find_repeats(samples, policy::kFewestRepeats, is_steady);
  for (const Graph& repeat : found | std::views::take(policy::kRepeatsLearnedAtOnce)) {
    Run run(repeat);
    run.restart(0);
    std::vector<Digest> digests;
    while (run.end() < repeat.nodes.size()) digests.push_back(run.extend());
    std::unique_lock lock(mutex_);
    const auto known = repeats_.find(digests.back());
    if (known != repeats_.end() && known->second &&
        std::ranges::includes(known->second->program->outputs, repeat.outputs))
      continue;
    lock.unlock();
    const auto part = make_part(repeat, nullptr, compile);
    lock.lock();
    if (repeat_count_++ % policy::kFollowedPrograms == 0) repeats_.clear();
    for (const Digest& digest : digests) repeats_.try_emplace(digest);
    repeats_[digests.back()] = part;
    ++epoch_;
  }
}

std::deque<Graph> PartCache::sample(Graph graph, size_t new_ops) {
  const std::scoped_lock lock(mutex_);
  if (!samples_.empty() || new_ops >= policy::kNewOpsWorthLearning)
    samples_.push_back(std::move(graph));
  return samples_.size() < policy::kFollowedSteps ? std::deque<Graph>{}
                                                  : std::exchange(samples_, {});
}

std::shared_ptr<Schedule> PartCache::schedule(Graph graph, const Settling::Judgement& judgement,
                                              const Compile& compile) {
  const hlo::Dims& steady_sizes = judgement.steady_sizes;
  const auto is_changing = [&](int64_t size) { return changes(size, steady_sizes); };
  graph = graph::narrow_cats(is_changing, Runtime::get().target())(std::move(graph), "");
  const auto schedule = std::make_shared<Schedule>();
  schedule->is_too_long = judgement.verdict == Settling::Verdict::TooLong;
  std::vector<Piece> pieces = cut(graph);
  if (schedule->is_too_long && pieces.size() * policy::kFewestRepeats > graph.nodes.size()) {
    learn(std::array<const Graph*, 1>{&graph}, steady_sizes, compile);
    pieces = cut(graph);
  }

  schedule->last_steps.resize(graph.inputs.size() + graph.types.size());
  schedule->steps.reserve(pieces.size());
  Run run(graph);
  size_t new_ops = 0;
  const Compile counting = [&](Graph single, const Digest* family) {
    new_ops += family == nullptr ? 1 : 0;
    return compile(std::move(single), family);
  };
  for (auto& [begin, end, part] : pieces) {
    if (!part) part = add_single(run, begin, steady_sizes, counting);
    run.cover(begin, end);
    add_step(*schedule, graph, run, begin, std::move(part));
  }
  for (Slot output : graph.outputs) {
    schedule->outputs.push_back(graph.inputs.size() + output);
    schedule->last_steps[schedule->outputs.back()] = SIZE_MAX;
  }

  if (schedule->is_too_long) return schedule;
  const std::deque<Graph> samples = sample(std::move(graph), new_ops);
  std::vector<const Graph*> pointers;
  for (const Graph& each : samples) pointers.push_back(&each);
  learn(pointers, steady_sizes, compile);
  return schedule;
}

}  // namespace torch_tpu::execution
