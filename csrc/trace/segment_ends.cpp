#include "trace/segment_ends.h"

#include <algorithm>
#include <memory_resource>
#include <unordered_map>
#include <unordered_set>

#include "base/policy.h"
#include "runtime/runtime.h"
#include "trace/segment.h"

namespace torch_tpu::trace {
namespace {

using Cuts = std::vector<size_t>;

// Where the ops since the last backward pass begin.
size_t after_backward(const Trace& trace) {
  return std::max(trace.begin(), trace.history.backward_end);
}

bool holds_activations(const Trace& trace, size_t end) {
  for (size_t i = after_backward(trace); i < std::min(end, trace.end()); ++i) {
    const Node* node = trace.at(i).node;
    if (node == nullptr || !node->taped) continue;
    for (const Array* result : node->results) {
      if (result != nullptr && result->holders > 0) return true;
    }
  }
  return false;
}

// A training step begins at its first use of a parameter, less the ops that also led into the step
// before: preparing a batch, say. Initial values of parameters are cut off in the same way.
Cuts step_cuts(const Trace& trace, const Call& call) {
  const bool stepped = trace.history.backward_end > trace.begin();
  // A parameter that is gathered is pending at every step. And what led into the last step depends
  // on what this rank has read, which the others may not have.
  if (trace.has_collectives() && !stepped) return {};
  if (trace.steps.repeating() && trace.fusing != Fusing::Promised && stepped)
    return {after_backward(trace)};
  const bool updated =
      call.origin.taped && std::ranges::any_of(call.operands, [](const View& view) {
        return view.parameter && view.storage->pending();
      });
  if (!stepped && (!updated || holds_activations(trace, trace.end()))) return {};
  size_t cut = trace.end();
  for (const auto& lead_in : trace.history.lead_ins) {
    size_t at = trace.end();
    for (auto it = lead_in.rbegin(); it != lead_in.rend() && at > after_backward(trace) &&
                                     trace.at(at - 1).shapeless_hash == *it;
         ++it) {
      cut = std::min(cut, --at);
    }
  }
  return {cut};
}

// How many ops lead up to both positions alike.
size_t shared_lead(const Trace& trace, size_t first, size_t second, size_t most) {
  size_t lead = 0;
  while (lead < most &&
         trace.at(first - lead - 1).shapeless_hash == trace.at(second - lead - 1).shapeless_hash) {
    ++lead;
  }
  return lead;
}

size_t shared_lead(const Trace& trace, size_t first, size_t second) {
  return shared_lead(trace, first, second, first - std::min(first, after_backward(trace)));
}

// Under torch.func no op shows its parameters, so a step is known only when its backward pass
// begins: the ops that lead up to it are those that led up to the first pass.
Cuts functional_step_cuts(const Trace& trace) {
  const Trace::LoopHistory& history = trace.history;
  const size_t first = history.first_pass_begin, second = trace.end();
  const bool has_parameters = !history.lead_ins.empty() && history.lead_in_end >= trace.begin();
  if (history.in_pass || has_parameters || first < trace.begin() ||
      history.backward_end <= trace.begin() || trace.has_collectives())
    return {};
  const size_t most = std::min(first - trace.begin(), second - history.backward_end);
  const size_t lead = shared_lead(trace, first, second, most);
  // Several passes over one forward pass share no more than a loss and a seed.
  const size_t pass = lead == first - trace.begin() ? 0 : history.first_pass_end - first;
  if (lead < std::max(policy::kFewestForwardNodes, pass / policy::kMostBackwardNodesPerNode))
    return {};
  return {first - lead, second - lead};
}

// Each layer's part of a stacked cache counts as its own.
uint64_t use_key(uint64_t shapeless_hash, const View& view) {
  constexpr size_t kFewestCacheAxes = 3;
  const int64_t span = view.sizes.size() < kFewestCacheAxes ? 0 : view.sizes[0] * view.strides[0];
  const bool is_a_layer = span > 0 && view.storage->bytes() / span / byte_size(view.dtype) <=
                                          policy::kMostStackedLayers;
  const uint64_t layer = is_a_layer ? view.offset / span : 0;
  return shapeless_hash ^ (view.storage->id() * 0x9e3779b97f4a7c15) ^ (layer * 0xc2b2ae3d27d4eb4f);
}

struct Repeats {
  size_t firsts = 0, repeats = 0;
  size_t last_first = 0;               // the position of the latest use that was new
  const Trace::Use* anchor = nullptr;  // the earliest use that came again
};

Repeats count_repeats(const Trace& trace, size_t from) {
  Repeats counts{.last_first = from};
  std::pmr::monotonic_buffer_resource arena;
  std::pmr::unordered_map<uint64_t, const Trace::Use*> seen(trace.history.uses.size(), &arena);
  for (const Trace::Use& use : trace.history.uses) {
    if (use.position < from) continue;
    const auto [entry, is_new] = seen.try_emplace(use.key, &use);
    if (is_new) {
      ++counts.firsts;
      counts.last_first = use.position;
    } else if (entry->second->position < use.position) {
      ++counts.repeats;
      if (counts.anchor == nullptr || entry->second < counts.anchor) counts.anchor = entry->second;
    }
  }
  return counts;
}

// A loop that uses the same storages in the same way again. Identical layers do not: they may share
// a mask, but most of what they use is their own.
Cuts revisit_cuts(const Trace& trace, const Repeats& counts) {
  if (counts.anchor == nullptr || 2 * counts.repeats < counts.firsts) return {};
  Cuts cuts{counts.anchor->position};
  for (const Trace::Use& use : trace.history.uses) {
    if (use.key == counts.anchor->key && use.position >= cuts.back() + policy::kFewestNodes) {
      cuts.push_back(use.position);
    }
  }
  if (cuts.size() < 2) return {};
  const size_t lead = shared_lead(trace, cuts[0], cuts[1]);
  for (size_t& cut : cuts) cut -= lead;
  return holds_activations(trace, cuts[1]) ? Cuts{} : cuts;
}

// A loop that touches nothing new since `from`, cut into equal runs of whole periods.
Cuts periodic_cuts(const Trace& trace, size_t from, size_t fewest) {
  if (trace.end() - from < 4 * fewest) return {};
  const size_t length = (trace.end() - from) / 2;
  size_t start = trace.end() - length;
  const auto signature = [&](size_t i) { return trace.at(start + i).signature; };
  // The longest border of each prefix, as in Knuth-Morris-Pratt, gives the shortest period.
  std::vector<size_t> border(length);
  for (size_t i = 1, k = 0; i < length; ++i) {
    while (k > 0 && signature(i) != signature(k)) k = border[k - 1];
    if (signature(i) == signature(k)) ++k;
    border[i] = k;
  }
  const size_t period = length - border.back();
  if (2 * period > length) return {};
  while (start > trace.begin() && trace.at(start - 1).signature == signature(period - 1)) --start;
  Cuts cuts;
  const size_t run = (fewest + period - 1) / period * period;
  for (size_t cut = start; cut <= trace.end(); cut += run) cuts.push_back(cut);
  return cuts;
}

Cuts loop_cuts(const Trace& trace, bool in_backward) {
  const size_t from = after_backward(trace);
  if (!in_backward && !holds_activations(trace, from + policy::kFewestNodes)) {
    const Repeats counts = count_repeats(trace, from);
    if (Cuts cuts = revisit_cuts(trace, counts); !cuts.empty()) return cuts;
    Cuts cuts = periodic_cuts(trace, counts.last_first, policy::kFewestNodes);
    if (cuts.size() > 1 && !holds_activations(trace, cuts[1])) return cuts;
  }
  if (trace.end() - trace.begin() < policy::kLongLoop) return {};
  const size_t quiet = count_repeats(trace, trace.begin()).last_first;
  return trace.end() - quiet < policy::kLongLoop
             ? Cuts{}
             : periodic_cuts(trace, quiet, policy::kLongLoopChunk);
}

int64_t stranded_bytes(const Trace& trace) {
  const uint64_t walk = new_walk();
  int64_t bytes = 0;
  for (const Node* node : trace.nodes_before(trace.end())) {
    for (Array* operand : node->operands) {
      if (operand->uploaded && operand->holders == 0 &&
          std::exchange(operand->walk, walk) != walk) {
        bytes += operand->type->bytes();
      }
    }
  }
  return bytes;
}

// A script may read its loss on only a few steps. If every step returns it, one program serves all.
void keep_losses(Trace& trace) {
  for (size_t i = trace.end(); i > after_backward(trace) && i + policy::kLossLookBack > trace.end();
       --i) {
    const Node* node = trace.at(i - 1).node;
    if (node == nullptr || !node->taped) continue;
    Array* result = node->results[0];
    if (result != nullptr && result->type->rank() == 0) trace.keep(result);
  }
}

void observe_passes(Trace& trace, bool in_backward) {
  Trace::LoopHistory& history = trace.history;
  if (std::exchange(history.in_pass, in_backward) == in_backward) return;
  // A pass with a trace of its own knows nothing of its forward pass.
  if (in_backward && !history.in_forward && trace.kind() == Trace::Kind::Thread)
    history.is_functional = true;
  if (in_backward && history.backward_end <= trace.begin()) history.first_pass_begin = trace.end();
  if (!in_backward && history.first_pass_end <= history.first_pass_begin)
    history.first_pass_end = trace.end();
}

}  // namespace

Cuts ends_of_loops(Trace& trace, const Call& call) {
  Trace::LoopHistory& history = trace.history;
  if (call.origin.in_backward()) {
    if (Cuts cuts = functional_step_cuts(trace); !cuts.empty()) return cuts;
  } else if (std::ranges::any_of(call.operands, &View::parameter)) {
    if (Cuts cuts = step_cuts(trace, call); !cuts.empty()) return cuts;
  }
  const size_t size = trace.end() - trace.begin();
  if (size >= policy::kMostNodes) return {trace.end()};
  if (history.uploaded_bytes >= policy::kMostStrandedBytes) {
    history.uploaded_bytes = 0;
    if (stranded_bytes(trace) >= policy::kMostStrandedBytes) return {trace.end()};
  }
  if (size <= policy::kFewestNodes || trace.end() < history.next_look ||
      runtime::shapes_are_fixed())
    return {};
  // Looking at geometric intervals costs a constant for each op.
  history.next_look = trace.end() + std::max(size / 2, policy::kFewestNodes);
  return loop_cuts(trace, call.origin.in_backward());
}

Cuts end_before_captured(Trace& trace, const Call& call) {
  const auto& [operation, shapeless_hash, operands, results, origin] = call;
  if (operation == nullptr || !operation->is_captured || origin.in_backward() || origin.taped ||
      runtime::shapes_are_fixed())
    return {};
  size_t before = trace.end();
  while (before > trace.begin() && trace.at(before - 1).shapeless_hash != shapeless_hash) --before;
  if (before-- == trace.begin() || holds_activations(trace, trace.end())) return {};

  std::unordered_set<uint64_t> used;
  for (const Trace::Use& use : trace.history.uses) used.insert(use.key);
  size_t firsts = 0;
  size_t repeats = 0;
  for (const View& view : operands) {
    if (view.storage->long_lived())
      ++(used.contains(use_key(shapeless_hash, view)) ? repeats : firsts);
  }
  const bool again =
      repeats > 0 ? repeats >= firsts : trace.history.captured_weight >= policy::kHeavyCaptures;
  if (!again) return {};
  return {std::max(trace.end() - shared_lead(trace, before, trace.end()), before + 1)};
}

std::optional<size_t> end_of_unneeded_step(const ArrayRef& value) {
  const Trace& trace = *value->producer->trace;
  if (trace.optimizer_steps.empty() || trace.is_anothers() || trace.has_collectives())
    return std::nullopt;
  const Trace::OptimizerStep& step = trace.optimizer_steps.back();
  const bool is_unneeded = step.has_ended && trace.history.backward_end <= step.end &&
                           value->producer->position >= step.end &&
                           ancestors({&value, 1}).front()->position >= step.end;
  return is_unneeded ? std::optional(step.end) : std::nullopt;
}

bool is_aside(const ArrayRef& value) {
  const Trace& trace = *value->producer->trace;
  return trace.active() && trace.end() - trace.begin() <= policy::kFewestNodes &&
         trace.history.backward_end <= trace.begin() && holds_activations(trace, trace.end()) &&
         std::ranges::none_of(ancestors({&value, 1}), [](const Node* node) {
           return node->taped || node->operation->peers;
         });
}

void observe(Trace& trace, const Call& call) {
  const auto& [operation, shapeless_hash, operands, results, origin] = call;
  Trace::LoopHistory& history = trace.history;
  if (operation != nullptr && operation->is_captured) history.captured_weight += operation->weight;
  trace.steps.observe(operation, origin);
  observe_passes(trace, origin.in_backward());
  if (origin.in_backward()) {
    // A pass that is itself taped, for a second derivative, does not end the step.
    if (!origin.taped && std::exchange(history.in_forward, false)) keep_losses(trace);
  } else if (std::ranges::any_of(operands, &View::parameter) &&
             (!history.in_forward || history.lead_in_end < trace.begin())) {
    history.lead_ins.resize(std::exchange(history.in_forward, true) ? 1 : 0);
    auto& lead_in = history.lead_ins.emplace_back();
    history.lead_in_end = trace.end();
    history.is_functional = false;
    for (size_t i = trace.begin(); i < trace.end(); ++i)
      lead_in.push_back(trace.at(i).shapeless_hash);
  }
  for (const View& view : operands) {
    Storage& storage = *view.storage;
    storage.is_parameter |= view.parameter;
    if (storage.long_lived()) {
      history.uses.push_back({trace.end(), use_key(shapeless_hash, view)});
    }
    Array* value = storage.value();
    if (value != nullptr && value->uploaded && !std::exchange(value->used, true)) {
      history.uploaded_bytes += storage.bytes();
    }
  }
}

}  // namespace torch_tpu::trace
