#include "execution/verification.h"

#include <algorithm>

namespace torch_tpu::execution {

// An update in front of the step is the last one's.
bool leaves_its_update(const Segment& segment, const Trace& trace) {
  const auto first = std::ranges::find_if(segment.nodes, &Node::trains);
  // The forward of an autograd Function is not taped.
  if (first == segment.nodes.end()) return trace.history.in_forward;
  return !segment.updates_parameters((*first)->position);
}

std::vector<Provenance> inherited_checks(const Trace& trace, const Segment& segment) {
  const auto is_new = [&](const Array* input) {
    return input->doubtful && input->provenance.until > trace.verified_until;
  };
  std::vector<Provenance> sources;
  if (!trace.active() || std::ranges::none_of(segment.inputs, is_new)) return sources;
  for (const Node* node : std::span(segment.nodes).first(segment.training_end)) {
    for (const Array* input : node->operands) {
      if (is_new(input)) sources.push_back(input->provenance);
    }
  }
  return sources;
}

void answer_for(const Provenance& source, Trace& trace, Device& device) {
  device.queue.share(source, trace.thread());
  trace.unverified_until = std::max(trace.unverified_until, source.until);
  if (trace.kind() != Trace::Kind::Backward) return;
  // The update is its thread's, which does not know a forward pass under torch.func for one.
  for (const std::shared_ptr<Trace>& other : Trace::active_on(trace.device())) {
    if (other->thread() == source.thread && source.until > other->verified_until)
      other->unverified_until = std::max(other->unverified_until, source.until);
  }
}

// Where each op is launched alone, an update's first write may be to the optimizer's state.
bool may_update(const Segment& segment, const Trace& trace) {
  const bool is_lone_op = eager_mode() != EagerMode::DeferAndFuse && segment.backward_end == 0;
  return segment.updates_parameters() ||
         ((is_lone_op || trace.history.is_functional) && !segment.writes().empty());
}

void verify_earlier_launches(Lock& lock, Trace& trace, Device& device) {
  const Provenance earlier{trace.thread(), trace.unverified_until};
  const auto settle = [&] {
    trace.verified_until = std::max(trace.verified_until, std::exchange(trace.unverified_until, 0));
  };
  try {
    const Unlocked unlocked(lock);
    device.queue.verify(earlier);
  } catch (const Error& error) {
    settle();
    throw FailedLaunch(error, earlier.until - 1);  // a timeout too
  }
  settle();
}

void verify_steps_of(Lock& lock, ThreadId thread) {
  for (const std::shared_ptr<Trace>& trace : Trace::all()) {
    if (!trace->active() || trace->thread() != thread || trace->unverified_until == 0) continue;
    verify_earlier_launches(lock, *trace, Runtime::get().device(trace->device()));
  }
}

bool has_update_behind(const Trace& trace, uint64_t launch) {
  const Segment segment(trace.nodes_before(trace.end()));
  uint64_t until = trace.unverified_until;
  for (const Provenance& source : inherited_checks(trace, segment))
    until = std::max(until, source.until);
  return launch < until && (!trace.optimizer_steps.empty() || may_update(segment, trace));
}

}  // namespace torch_tpu::execution
