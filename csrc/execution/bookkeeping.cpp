#include "execution/bookkeeping.h"

#include <algorithm>

#include "execution/executor.h"
#include "execution/host_copies.h"
#include "execution/launch.h"
#include "runtime/memory_pressure.h"
#include "trace/snapshot.h"

namespace torch_tpu::execution {
namespace {

bool is_light(const Node* node) {
  const ops::Operation& operation = *node->operation;
  // The host rounds differently from a chip, and the ranks of a job must stay equal to the bit.
  const auto is_small = [](const hlo::Type& type) {
    return type.numel() <= policy::kMostEvaluatedElements &&
           !(is_inexact(type.dtype) && has_process_group());
  };
  // A check that is still pending may have to hold such a write back.
  const auto is_state = [](const Array* result) {
    return result != nullptr && result->written_to != nullptr && result->written_to->long_lived();
  };
  return !operation.offloads && !operation.reloads &&
         std::ranges::all_of(operation.operands, is_small) &&
         std::ranges::all_of(operation.results, is_small) &&
         std::ranges::none_of(node->results, is_state);
}

// Those that need only each other. Left pending, they would make the model's next program another.
std::vector<Node*> light_nodes(const Trace& trace) {
  std::vector<Node*> nodes;
  const auto is_at_hand = [&](const Array* operand) {
    return !operand->pending() ||
           std::ranges::binary_search(nodes, operand->producer->position, {}, &Node::position);
  };
  for (Node* node : trace.nodes_before(trace.end())) {
    if (is_light(node) && std::ranges::all_of(node->operands, is_at_hand)) nodes.push_back(node);
  }
  return nodes;
}

void fetch_inputs(Lock& lock, const std::vector<ArrayRef>& inputs, int device) {
  for (const ArrayRef& input : inputs)
    Runtime::get().device(device).queue.share(input->provenance, caller());
  ++stats().host_syncs;
  fetch(lock, device, inputs);
}

}  // namespace

std::atomic<Choice>& host_evaluation() {
  static std::atomic choice = Choice::AsNeeded;
  return choice;
}

void Bookkeeping::note_launch(const Program& program) {
  if (program.weight >= policy::kFewestNodes) reads_left_ = policy::kMostBookkeepingReads;
}

void Bookkeeping::note_upload(const hlo::Type& type) {
  if (type.rank() > 1 && type.bytes() >= policy::kLargeTransferBytes)
    reads_left_ = policy::kMostBookkeepingReads;
}

bool Bookkeeping::is_due(const Trace& trace) const {
  if (trace.kind() != Trace::Kind::Thread || trace.is_anothers() || trace.has_collectives() ||
      trace.history.backward_end > trace.begin() || !trace.optimizer_steps.empty())
    return false;
  if (host_evaluation() != Choice::AsNeeded) return host_evaluation() == Choice::Always;
  if (reads_left_ <= 0 || trace.end() - trace.begin() > policy::kLongLoopChunk) return false;
  // If more is pending, the read is a good time to launch it.
  size_t weight = 0;
  for (const Node* node : trace.nodes_before(trace.end())) weight += node->operation->weight;
  return weight < policy::kFewestNodes;
}

std::shared_ptr<const HostProgram> Bookkeeping::program_for(const Segment& segment,
                                                            const ops::Target& target) {
  Digest key = segment.digests.back();
  for (uint32_t output : segment.outputs) key.add(output);
  if (const auto* known = programs_.find(key)) return *known;
  auto program = std::make_shared<const HostProgram>(to_graph(segment, segment.outputs), target);
  if (program->evaluation.work().value_or(INT64_MAX) > policy::kMostEvaluatedWork) program.reset();
  return programs_.insert(key, std::move(program));
}

bool evaluate_bookkeeping(Lock& lock, const ArrayRef& value) {
  const std::shared_ptr<Executor> executor = Executor::current();
  Bookkeeping& bookkeeping = executor->programs.bookkeeping;
  const std::shared_ptr<Trace> trace = value->producer->trace->shared_from_this();
  Device& device = Runtime::get().device(trace->device());
  while (bookkeeping.is_due(*trace)) {
    device.launched.wait(lock, [&] { return device.launching != trace.get(); });
    if (!value->pending() || value->producer->trace != trace.get()) break;
    std::vector<Node*> nodes = light_nodes(*trace);
    if (std::ranges::find(nodes, value->producer) == nodes.end()) break;
    Segment segment(std::move(nodes));
    auto program = bookkeeping.program_for(segment, executor->target());
    if (!program) {
      segment = Segment(ancestors({&value, 1}));
      program = bookkeeping.program_for(segment, executor->target());
    }
    if (!program) break;
    std::vector<ArrayRef> lacking;
    for (Array* input : segment.inputs) {
      check_usable(*input);
      if (!input->host_copy && Snapshot::current() == nullptr) lacking.emplace_back(input);
    }
    if (!lacking.empty()) {
      fetch_inputs(lock, lacking, trace->device());
      continue;
    }
    if (!executor->evaluate(*program, segment, trace->device())) break;
    bookkeeping.count_read();
    const std::vector<Node*> rest = trace->nodes_before(trace->end());
    flush(lock, *trace, rest.empty() ? trace->end() : rest[0]->position);
    return true;
  }
  return false;
}

bool run_on_host(const HostProgram& program, const Segment& segment, int device) {
  std::vector<hlo::Cells> arguments;
  for (const Array* input : segment.inputs)
    arguments.push_back(cells_of(input->type->dtype, *input->host_copy));
  const ops::Translation& translation = program.lowered.translation;
  const std::vector<uint32_t> words = translation.packing().pack(segment.scalars);
  if (!words.empty()) arguments.emplace_back(words.begin(), words.end());
  const std::vector<hlo::Cells> results = program.evaluation.run(std::move(arguments));
  if (!translation.faults().empty() && results.back()[0] != 0) return false;

  // The device is given each result, since it might compute another last bit than has been read.
  const std::vector<ArrayRef> outputs = segment.hold(segment.outputs);
  std::vector<std::shared_ptr<std::vector<std::byte>>> copies;
  std::vector<pjrt::Buffer> buffers;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const hlo::Type& type = *outputs[i]->type;
    copies.push_back(std::make_shared<std::vector<std::byte>>(bytes_of(type.dtype, results[i])));
    buffers.push_back(upload_with_room(device, type, {copies[i]->data(), copies[i]}));
  }
  for (Node* node : segment.pinned()) node->unpin();
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i]->host_copy = copies[i];
    outputs[i]->uploaded = true;
    outputs[i]->resolve(std::move(buffers[i]));
  }
  ++stats().host_evaluations;
  return true;
}

}  // namespace torch_tpu::execution
