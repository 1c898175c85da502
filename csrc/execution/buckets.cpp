#include "execution/buckets.h"

#include <algorithm>

#include "bounds/rewriter.h"
#include "graph/pipeline.h"
#include "ops/kernels.h"
#include "runtime/runtime.h"

namespace torch_tpu::execution {
namespace {

using bounds::Outline;
using bounds::Padding;

std::vector<const Padding*> costly_paddings(const graph::Graph& graph) {
  std::vector<const Padding*> paddings;
  for (const graph::Input& input : graph.inputs) {
    const bool costly = input.type.bytes() > policy::kCheapRepaddingBytes;
    paddings.push_back(costly ? input.padding.get() : nullptr);
  }
  return paddings;
}

// Padding an embedding table, or the first value of one, would mean a second copy. So tables of
// other sizes make other families.
void add_table_sizes(const graph::Graph& graph, Digest& structure) {
  const auto add = [&](graph::Slot slot) {
    if (graph.type(slot).bytes() >= policy::kTableBytes) structure.add(graph.type(slot).dims);
  };
  if (graph.inputs.empty()) std::ranges::for_each(graph.outputs, add);
  const bool trains = std::ranges::any_of(graph.nodes, &graph::Node::backward);
  for (const graph::Node& node : graph.nodes) {
    const ops::Operation& operation = *node.operation;
    if ((operation.looks_up_rows() || (trains && operation.writes_rows())) &&
        graph::is_input(node.operands[0]))
      add(node.operands[0]);
  }
}

size_t exact_sizes(const graph::Graph& graph, bool sizes_are_changing) {
  if (routes_tokens() || !graph.mesh.replicas.empty()) return 1;
  if (has_process_group()) return policy::kExactSizesInAJob;
  return sizes_are_changing ? 1 : policy::kExactSizes;
}

std::vector<size_t> splits_around(const graph::Graph& graph, std::set<size_t> positions) {
  if (positions.empty()) return {};
  std::vector<size_t> splits;
  const graph::Graph split =
      graph::split_around(std::move(positions))(graph, Runtime::get().dump_dir());
  for (const graph::Node& node : split.nodes) {
    if (node.starts_part) splits.push_back(node.position);
  }
  return splits;
}

Digest structure_alone(const ops::Operation& operation) {
  ops::Translation translation(Runtime::get().target());
  const hlo::Values results = lower_alone(operation, translation);
  return Outline(translation.builder(), results).structure();
}

// A lowering that unrolls over a size, or makes a table of it, has another structure for each.
std::set<size_t> unsteady_nodes(const graph::Graph& graph,
                                std::span<const std::shared_ptr<const ops::Operation>> before) {
  std::set<size_t> positions;
  for (size_t i = 0; i < before.size(); ++i) {
    const ops::Operation& now = *graph.nodes[i].operation;
    if (before[i]->digest != now.digest && before[i]->operands != now.operands &&
        structure_alone(*before[i]) != structure_alone(now)) {
      positions.insert(graph.nodes[i].position);
    }
  }
  return positions;
}

Fit fit_of(const Outline& outline, const bounds::Family::Place& place,
           const graph::Lowered& lowered, size_t outputs, const ops::Packing& packing) {
  const auto& [plan, bounds] = *place.bucket;
  const auto padding = [&](hlo::Value value) -> std::shared_ptr<const Padding> {
    Padding found = plan->padding(outline, value, place.lengths, bounds);
    if (found == Padding::none(value.dims())) return nullptr;
    return std::make_shared<const Padding>(std::move(found));
  };
  Fit fit{.is_loose = place.is_loose};
  for (hlo::Value input : lowered.inputs) fit.inputs.push_back(padding(input));
  for (size_t i = 0; i < outputs; ++i) fit.outputs.push_back(padding(lowered.results[i]));
  std::vector<ops::Number> lengths;
  for (int64_t length : place.lengths) lengths.push_back(ops::Number::of(length));
  for (const hlo::Instruction* table : plan->tables(outline)) {
    const size_t end =
        lengths.size() + size_of(plan->layout(outline, table->results[0], 0), bounds);
    for (int64_t bits : table->entries) lengths.push_back(ops::Number::of(bits));
    lengths.resize(end);
  }
  fit.lengths = packing.pack(lengths);
  fit.useful_work = static_cast<int64_t>(plan->work(place.lengths));
  fit.padding_work = static_cast<int64_t>(plan->work(bounds)) - fit.useful_work;
  return fit;
}

}  // namespace

std::atomic<bool>& routes_tokens() {
  static std::atomic<bool> routes = false;
  return routes;
}

std::atomic<bool>& has_process_group() {
  static std::atomic<bool> flag = false;
  return flag;
}

void Buckets::clear() {
  const std::scoped_lock lock(mutex_);
  families_.clear();
  streaks_.clear();
}

std::pair<std::shared_ptr<Buckets::Family>, Buckets::Operations> Buckets::enter(
    const graph::Graph& graph, const Digest& structure, const Digest& shapeless_hash) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Family>& family = families_[structure];
  Streak& streak = streaks_[shapeless_hash];
  streak.length = family ? 0 : streak.length + 1;
  if (!family) family = std::make_shared<Family>();
  Operations before = std::exchange(streak.last, {});
  if (streak.length < policy::kUnsteadyStreak - 1) return {family, {}};
  for (const graph::Node& node : graph.nodes) streak.last.push_back(node.operation);
  return {family, std::move(before)};
}

Buckets::Shared Buckets::rewrite(const graph::Graph& graph, const graph::Lowered& lowered,
                                 const Outline& outline, const bounds::Bucket& bucket,
                                 Purpose purpose, hlo::Values& refused) {
  ops::Translation translation(lowered.translation.target());
  bounds::Rewriter rewriter(outline, *bucket.plan, bucket.bounds, translation);
  const auto types = [&](const hlo::Values& values) {
    std::vector<hlo::Type> buffers;
    for (hlo::Value value : values) buffers.push_back(rewriter.buffer_type(value));
    return buffers;
  };
  const std::vector<hlo::Type> arguments = types(outline.function().arguments);
  std::vector<std::string> donated = graph::donations(graph, arguments, types(lowered.results));
  donated.resize(arguments.size());
  hlo::Values parameters;
  for (size_t i = 0; i < arguments.size(); ++i) {
    parameters.push_back(translation.builder().parameter(arguments[i], donated[i]));
  }
  const hlo::Values results = rewriter.run(parameters);
  refused = rewriter.refused();
  if (!refused.empty()) return {};
  return {std::make_shared<Code>(translation, results, donated, graph.mesh, purpose),
          translation.packing()};
}

void Buckets::foresee(Family& family, const bounds::Family::Place& place, const graph::Graph& graph,
                      const graph::Lowered& lowered, const Outline& outline,
                      const Request& request) {
  std::unique_lock lock(family.mutex);
  const std::shared_ptr<const bounds::Bucket> next = family.sizes.next_bucket(place);
  lock.unlock();
  if (!next) return;
  Shared shared;
  try {
    hlo::Values refused;
    shared = rewrite(graph, lowered, outline, *next, request.purpose, refused);
  } catch (const ops::KernelRefused&) {
    return;  // the program that needs the bucket falls back by itself
  }
  if (!shared.code) return;
  request.foresee(*shared.code);
  lock.lock();
  family.sizes.add_foreseen(next);
  family.buckets[next.get()] = std::move(shared);
}

Buckets::Verdict Buckets::place(const graph::Graph& graph, graph::Lowered& lowered,
                                Program& program, const Request& request) {
  const Outline outline(lowered.translation.builder(), lowered.results);
  Digest structure = outline.structure();
  // Scalars that nothing needs still lengthen their argument, which is never padded.
  for (const ops::ScalarUse& use : program.packing.uses()) structure.add(byte_size(use.dtype));
  add_table_sizes(graph, structure);
  if (request.family != nullptr) structure.add(*request.family);
  const auto [family, before] = enter(graph, structure, program.shapeless_hash);
  program.family_launches = family->launches;
  Verdict verdict{splits_around(graph, unsteady_nodes(graph, before))};
  if (!verdict.splits.empty()) return verdict;

  const auto trains = [](const graph::Node& node) { return node.taped || node.backward; };
  const int64_t launches = *family->launches;
  std::unique_lock lock(family->mutex);
  const auto place = family->sizes.place(
      outline, {.arguments = costly_paddings(graph),
                .exact_sizes = exact_sizes(graph, launches == 1 || request.sizes_are_changing),
                .runs_seldom = std::ranges::none_of(graph.nodes, trains) &&
                               launches < policy::kFrequentLaunches});
  if (!place) return {};
  Shared shared = place->is_new ? Shared{} : family->buckets.at(place->bucket.get());
  lock.unlock();

  if (place->is_new) {
    hlo::Values refused;
    shared = rewrite(graph, lowered, outline, *place->bucket, request.purpose, refused);
    if (!shared.code) {
      std::set<size_t> positions;
      for (hlo::Value value : refused) {
        if (const auto position = lowered.position_of(value)) positions.insert(*position);
      }
      return {splits_around(graph, std::move(positions))};
    }
    verdict.keep = [family, bucket = place->bucket, shared] {
      const std::scoped_lock keeping(family->mutex);
      family->sizes.add(bucket);
      family->buckets[bucket.get()] = shared;
    };
  } else if (request.foresee) {
    foresee(*family, *place, graph, lowered, outline, request);
  }
  program.code = shared.code;
  program.fit = fit_of(outline, *place, lowered, graph.outputs.size(), shared.packing);
  return verdict;
}

}  // namespace torch_tpu::execution
