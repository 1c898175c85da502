#include "execution/joint_launch.h"

#include <algorithm>
#include <iostream>
#include <ranges>
#include <unordered_set>

#include "execution/dry_run.h"
#include "execution/transfers.h"

namespace torch_tpu::execution {
namespace {

using ops::Proposal;

bool is_collective(const Node* node) { return node->operation->peers != nullptr; }

bool infers(const Segment& segment, size_t steps) {
  return steps == 0 && segment.training_end == 0;
}

// Each meeting passes on what the ones before have found, so on a mesh every rank hears of all.
// The others that a rank leaves waiting hear when it comes to them with a lone collective.
Proposal meet_all(const ops::ProcessGroups& groups, Proposal proposal,
                  const std::string& description) {
  for (const auto& group : groups) {
    const bool tentative = proposal.tentative;
    proposal = group->meet(std::move(proposal), description);
    proposal.tentative = tentative;
    if (proposal.core == Proposal::kDiffers) break;
  }
  return proposal;
}

// The index of the last collective of the backward pass, or else of the last one. What follows it
// may differ between ranks, as the updates of uneven shards do.
size_t core_end(const Segment& segment) {
  size_t last = 0;
  for (size_t i = segment.nodes.size(); i-- > 0;) {
    if (!is_collective(segment.nodes[i])) continue;
    if (segment.nodes[i]->backward) return i;
    last = std::max(last, i);
  }
  return last;
}

// What comes before a step and is not needed by it, such as the last step's metrics. A rank that
// has read these no longer has them, so they must not be part of the program that all share.
JointLaunch::Outcome leftovers(const Segment& segment) {
  const auto step = std::ranges::find_if(segment.nodes, &Node::trains);
  if (step == segment.nodes.end()) return {};
  const std::span<Node* const> before(segment.nodes.begin(), step);
  std::unordered_set<const Node*> needed;
  for (const Node* node : std::views::reverse(segment.nodes)) {
    if (node->position < (*step)->position && !needed.contains(node)) continue;
    for (const Array* operand : node->operands) {
      if (operand->pending() && operand->producer->position < (*step)->position)
        needed.insert(operand->producer);
    }
  }
  for (const Node* node : std::views::reverse(before)) {
    if (is_collective(node) && !needed.contains(node)) return {.splits = {node->position + 1}};
  }
  JointLaunch::Outcome outcome;
  std::unordered_set<const Node*> joint;
  const auto is_joint = [&](const Array* operand) { return joint.contains(operand->producer); };
  for (const Node* node : before) {
    if (is_collective(node) || std::ranges::any_of(node->operands, is_joint)) {
      joint.insert(node);
    } else if (!needed.contains(node)) {
      for (Array* result : node->results) {
        if (result != nullptr && !Segment::is_private(*result)) outcome.apart.emplace_back(result);
      }
    }
  }
  return outcome;
}

}  // namespace

CollectivesTurn::CollectivesTurn(Lock& lock, Device& device) : device_(device) {
  device.launched.wait(
      lock, [&] { return device.meeting == kAnyThread || device.meeting == this_thread(); });
  before_ = std::exchange(device.meeting, this_thread());
}

CollectivesTurn::~CollectivesTurn() {
  device_.meeting = before_;
  ++device_.meetings;
  device_.launched.notify_all();
}

std::vector<size_t> around_collectives(std::span<Node* const> nodes) {
  std::vector<size_t> positions;
  for (const Node* node : nodes) {
    if (is_collective(node))
      positions.insert(positions.end(), {node->position, node->position + 1});
  }
  return positions;
}

void abandon_collectives(Trace& trace, const Error& error) {
  const auto failure = std::make_shared<Error>(error);
  std::vector<ArrayRef> results;
  for (const Node* node : trace.nodes_before(trace.end())) {
    if (!is_collective(node)) continue;
    // Of a disagreement all ranks have heard, and a call that has raised may be made again.
    int64_t& abandoned = node->operation->peers->abandoned;
    if (trace.kind() != Trace::Kind::Alone) ++abandoned;
    if (error.kind() == Error::Kind::Distributed) abandoned = 0;
    if (node->results[0] != nullptr) results.emplace_back(node->results[0]);
  }
  for (const ArrayRef& result : results) result->resolve({}, failure);
}

JointLaunch::Outcome JointLaunch::attempt(Lock& lock, const Segment& segment, size_t steps) {
  if (segment.is_lone_collective() && segment.nodes[0]->operation->relay) {
    relay(lock, *segment.nodes[0]);
    return {};
  }
  if (segment.is_lone_collective()) return launch_lone(lock, segment, steps);
  std::optional<Outcome> outcome = before_meeting(segment, steps);
  if (!outcome) {
    held_ = segment.hold(segment.outputs);
    outcome = propose(lock, segment, steps);
  }
  if (!outcome->splits.empty()) {
    held_.clear();
    terms_.reset();
    negotiated_ = awaited_tier_ = false;
  }
  return std::move(*outcome);
}

// Outside training, sizes often change. A collective cannot be padded, but the work between can.
std::optional<JointLaunch::Outcome> JointLaunch::before_meeting(const Segment& segment,
                                                                size_t steps) const {
  std::vector<Node*> alone;
  std::ranges::copy_if(segment.nodes, std::back_inserter(alone), &Node::alone);
  if (!alone.empty()) return Outcome{.splits = around_collectives(alone)};
  if (trace_.fusing == Fusing::Promised) return std::nullopt;
  ProgramCache& programs = Executor::current()->programs;
  const auto comes_again = [&] {
    return std::exchange(programs.inferred[segment.joint_family()], true);
  };
  if (programs.unfusable.find(segment.key()) != nullptr ||
      (infers(segment, steps) && !(trace_.fusing == Fusing::Likely && comes_again()))) {
    return Outcome{.splits = around_collectives(segment.nodes)};
  }
  Outcome outcome = leftovers(segment);
  if (outcome.splits.empty() && outcome.apart.empty()) return std::nullopt;
  return outcome;
}

JointLaunch::Outcome JointLaunch::launch_lone(Lock& lock, const Segment& segment, size_t steps) {
  Executor& executor = *Executor::current();
  ops::Peers& group = *segment.groups[0];
  const std::shared_ptr<Program> program = executor.programs.find(segment);
  if (!program) {
    prepare_jointly(lock, segment, Runtime::get().device(trace_.device()),
                    {.mesh = ops::Mesh::of(group), .outputs = {0}}, /*may_pad=*/false);
    return {};
  }
  const auto rendezvous = [&](ops::MissingTiers& /*missing*/) {
    return group.meet(Proposal::of(program->code->digest), *program->name).launch_id;
  };
  return {executor.launch(lock, program, segment, trace_, steps, rendezvous) ? program : nullptr};
}

JointLaunch::Outcome JointLaunch::propose(Lock& lock, const Segment& segment, size_t steps) {
  Executor& executor = *Executor::current();
  const Digest key = segment.key();
  const std::vector<size_t> unfused = around_collectives(segment.nodes);
  const auto give_up = [&] {
    executor.programs.unfusable.insert(key, true);
    return Outcome{.splits = unfused};
  };
  if (std::optional<Terms> terms = std::exchange(terms_, std::nullopt)) {
    const bool may_pad = trace_.fusing == Fusing::Likely && infers(segment, steps);
    try {
      if (!prepare_jointly(lock, segment, Runtime::get().device(trace_.device()), std::move(*terms),
                           may_pad))
        return give_up();
    } catch (const Error& error) {
      if (trace_.fusing == Fusing::Promised) throw;
      std::cerr << "torch_tpu: each collective of this step is a program of its own, which is "
                   "slower, since "
                << error.what() << '\n';
      return give_up();
    }
    return {};
  }

  const size_t core =
      trace_.fusing == Fusing::Promised ? segment.nodes.size() - 1 : core_end(segment);
  const size_t after_core = segment.nodes[core]->position + 1;
  const std::shared_ptr<Program> program = executor.programs.find(segment);
  const std::string name = program ? *program->name : describe(segment);
  const Proposal own{.code = program ? Proposal::mark(program->code->digest) : Proposal::kDiffers,
                     .ops = Proposal::mark(segment.digests.back()),
                     .core = Proposal::mark(segment.digests[core]),
                     .tentative = trace_.fusing != Fusing::Promised};
  Proposal met = own;  // as it stays in a dry run
  bool has_met = false;
  const auto rendezvous = [&](ops::MissingTiers& missing) {
    met = own;
    met.missing = missing;
    met = meet_all(segment.groups, std::move(met), name);
    missing = met.missing;
    has_met = true;
    return met.code == Proposal::kDiffers ? std::nullopt : std::optional(met.launch_id);
  };
  if (program) {
    if (executor.launch(lock, program, segment, trace_, steps, rendezvous)) return {program};
    if (!has_met) return {};
    // They have no tier in common. The next time, those on quick code have waited for the final.
    if (met.code != Proposal::kDiffers)
      return std::exchange(awaited_tier_, true) ? give_up() : Outcome{};
  } else if (!in_dry_run()) {
    const Unlocked unlocked(lock);
    ops::MissingTiers missing;
    rendezvous(missing);
  }

  if (met.core == Proposal::kDiffers) {
    trace_.steps.differed |=
        trace_.fusing != Fusing::Likely && std::ranges::none_of(segment.groups, &ops::Peers::rank);
    return {.splits = unfused};
  }
  if (met.ops == Proposal::kDiffers) return {.splits = {after_core}};
  // Ranks whose programs differ even so have different libraries of kernels, say.
  if (!std::exchange(negotiated_, true)) terms_ = negotiate(lock, segment);
  return terms_ ? Outcome{} : give_up();
}

// It uses only what the segment has copied, since the lock has been away.
std::optional<Terms> JointLaunch::negotiate(Lock& lock, const Segment& segment) {
  Proposal proposal = Proposal::of(Digest(segment.digests.back()).add("terms"));
  proposal.tentative = true;
  proposal.facts = own_facts(segment);
  if (!in_dry_run()) {
    const Unlocked unlocked(lock);
    proposal = meet_all(segment.groups, std::move(proposal), "the terms of a step's program");
  }
  return proposal.ops == Proposal::kDiffers ? std::nullopt : terms_of(segment, proposal.facts);
}

}  // namespace torch_tpu::execution
