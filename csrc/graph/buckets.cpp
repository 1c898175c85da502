#include "graph/buckets.h"

#include <algorithm>
#include <set>

#include "base/policy.h"
#include "bounds/rewriter.h"
#include "graph/runtime.h"

namespace torch_tpu::graph {
namespace {

using bounds::Outline;
using bounds::Padding;

std::vector<const Padding*> costly_paddings(const Cut& cut) {
  std::vector<const Padding*> paddings;
  for (const Array* input : cut.inputs) {
    paddings.push_back(input->type->bytes() > policy::kCheapRepaddingBytes ? input->padding.get()
                                                                           : nullptr);
  }
  return paddings;
}

size_t exact_sizes(bool sizes_are_changing) {
  if (has_process_group()) return policy::kExactSizesInAJob;
  return sizes_are_changing ? 1 : policy::kExactSizes;
}

// None if the rest is too little to be worth more programs.
std::vector<size_t> cuts_around(const std::set<size_t>& nodes, size_t count) {
  std::vector<size_t> cuts;
  for (size_t i = 1; i < count && count > (policy::kFewestSparedNodes + 1) * nodes.size(); ++i) {
    if (nodes.contains(i - 1) != nodes.contains(i)) cuts.push_back(i);
  }
  return cuts;
}

Digest structure_alone(const ops::Operation& operation) {
  ops::Translation translation(Runtime::get().target());
  const hlo::Values results = lower_alone(operation, translation);
  return Outline(translation.builder(), results).structure();
}

Fit fit_of(const Outline& outline, const bounds::Family::Place& place, const Lowered& lowered,
           const ops::Packing& packing) {
  const auto& [plan, bounds] = *place.bucket;
  const auto padding = [&](hlo::Value value) -> std::shared_ptr<const Padding> {
    Padding found = plan->padding(outline, value, place.lengths, bounds);
    if (found == Padding::none(value.dims())) return nullptr;
    return std::make_shared<const Padding>(std::move(found));
  };
  Fit fit{.is_loose = place.is_loose};
  for (hlo::Value input : lowered.inputs) fit.inputs.push_back(padding(input));
  for (uint32_t index : lowered.outputs) fit.outputs.push_back(padding(lowered.values[index]));
  std::vector<ops::Number> lengths;
  for (int64_t length : place.lengths) lengths.push_back(ops::Number::of(length));
  fit.lengths = packing.pack(lengths);
  fit.useful_work = static_cast<int64_t>(plan->work(place.lengths));
  fit.padding_work = static_cast<int64_t>(plan->work(bounds)) - fit.useful_work;
  return fit;
}

}  // namespace

std::atomic<bool>& has_process_group() {
  static std::atomic<bool> flag = false;
  return flag;
}

std::shared_ptr<Program> Buckets::sibling(const Cut& cut, const Digest& form) {
  const Variants* variants = siblings_.find(form);
  return variants == nullptr ? nullptr : variants->find(cut);
}

void Buckets::add_sibling(const Digest& form, std::shared_ptr<Program> program) {
  siblings_[form].insert(std::move(program));
}

void Buckets::count(Program& program) {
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

bool Buckets::outdated(const Program& program) {
  return program.fit &&
         (program.fit->settled ||
          (program.fit->is_loose && *program.family_launches >= policy::kFrequentLaunches));
}

// A lowering that unrolls over a size, or makes a table of it, has another structure for each.
std::vector<size_t> Buckets::unsteady_nodes(const Cut& cut, const Digest& form, bool is_new) {
  Streak& streak = streaks_[form];
  streak.length = is_new ? streak.length + 1 : 0;
  const auto before = std::exchange(streak.last, {});
  if (streak.length < policy::kUnsteadyStreak - 1) return {};
  std::set<size_t> nodes;
  for (const Node* node : cut.nodes) {
    const size_t i = streak.last.size();
    streak.last.push_back(node->operation);
    if (!before.empty() && before[i]->digest != node->operation->digest &&
        before[i]->operands != node->operation->operands &&
        structure_alone(*before[i]) != structure_alone(*node->operation)) {
      nodes.insert(i);
    }
  }
  return cuts_around(nodes, cut.nodes.size());
}

Buckets::Verdict Buckets::place(const Cut& cut, const Digest& form, Lowered& lowered,
                                Program& program) {
  const Outline outline(lowered.translation.builder(), lowered.results);
  std::shared_ptr<Family>& entry = families_[outline.structure()];
  const bool is_new = !entry;
  if (is_new) entry = std::make_shared<Family>();
  const std::shared_ptr<Family> family = entry;
  program.family_launches = family->launches;
  if (std::vector<size_t> cuts = unsteady_nodes(cut, form, is_new); !cuts.empty()) return {cuts};

  const auto place = family->sizes.place(
      outline,
      {.arguments = costly_paddings(cut),
       .exact_sizes = exact_sizes(*family->launches == 1 ||
                                  exact_launches_in_a_row_ < policy::kSteadyLaunches),
       .runs_seldom = cut.backward_end == 0 && std::ranges::none_of(cut.nodes, &Node::taped) &&
                      *family->launches < policy::kFrequentLaunches});
  if (!place) return {};
  Verdict verdict;
  Shared shared;
  if (place->is_new) {
    ops::Translation translation(Runtime::get().target());
    bounds::Rewriter rewriter(outline, *place->bucket->plan, place->bucket->bounds, translation);
    const auto types = [&](const hlo::Values& values) {
      std::vector<hlo::Type> buffers;
      for (hlo::Value value : values) buffers.push_back(rewriter.buffer_type(value));
      return buffers;
    };
    const std::vector<hlo::Type> arguments = types(outline.function().arguments);
    std::vector<std::string> donated =
        donations(cut, lowered.outputs, arguments, types(lowered.results));
    donated.resize(arguments.size());
    hlo::Values parameters;
    for (size_t i = 0; i < arguments.size(); ++i) {
      parameters.push_back(translation.builder().parameter(arguments[i], donated[i]));
    }
    const hlo::Values results = rewriter.run(parameters);
    if (!rewriter.refused().empty()) {
      std::set<size_t> nodes;
      for (hlo::Value value : rewriter.refused()) nodes.insert(lowered.node_of(value));
      return {cuts_around(nodes, cut.nodes.size())};
    }
    shared = {std::make_shared<Code>(translation.builder(), results, donated),
              translation.packing()};
    verdict.keep = [family, bucket = place->bucket, shared] {
      family->sizes.add(bucket);
      family->buckets[bucket.get()] = shared;
    };
  } else {
    shared = family->buckets.at(place->bucket.get());
  }
  program.code = shared.code;
  program.fit = fit_of(outline, *place, lowered, shared.packing);
  return verdict;
}

}  // namespace torch_tpu::graph
