#include "trace/capture.h"

#include <algorithm>
#include <unordered_map>

#include "graph/lowering.h"
#include "graph/pipeline.h"
#include "runtime/runtime.h"
#include "trace/segment.h"

namespace torch_tpu::trace {
namespace {

thread_local Capture* innermost = nullptr;

}  // namespace

Capture::Capture(int device, std::string name) : outer_(innermost), name_(std::move(name)) {
  Runtime::get().device(device);
  const Lock lock = global_lock();
  trace_ = Trace::make(device, Trace::Kind::Captured);
  innermost = this;
}

Capture::~Capture() {
  innermost = outer_;
  if (outer_ != nullptr) outer_->needed_values |= needed_values;
  const Lock lock = global_lock();
  trace_->retire(trace_->end(), Trace::Kind::Captured);
  trace_.reset();
  const auto error = std::make_shared<const Error>(
      Error::Kind::Runtime, "This tensor has no value: it stood for an input of a compiled graph");
  for (const ArrayRef& input : inputs_) input->error = error;
  inputs_.clear();
}

Capture* Capture::current() { return innermost; }

void Capture::forbid(std::string_view what) {
  if (innermost == nullptr) return;
  innermost->needed_values = true;
  fail("it ", what);
}

void Capture::add_input(Storage& storage, const hlo::Type& type) {
  const Lock lock = global_lock();
  storage.assign(inputs_.emplace_back(ArrayRef::of(type, {})).get());
}

void Capture::add_number(Storage& storage, hlo::DType dtype) {
  auto operation = std::make_shared<ops::Operation>();
  operation->name = "aten::scalar_tensor";
  operation->scalar_count = 1;
  operation->lower = [dtype](ops::Op& op) { return hlo::Values{op.scalar(0, dtype)}; };
  operation->complete(Runtime::get().target());
  const Lock lock = global_lock();
  const Origin now = origin();
  const Scalar number{.source = ++numbers_};
  storage.assign(Recording(*trace_, now).add(operation, {}, {&number, 1}).results[0]);
}

std::array<Scalar, 2> Capture::draw() {
  const uint32_t before = numbers_ + (2 * draws_++);
  return {Scalar{.source = before + 1}, Scalar{.source = before + 2}};
}

bool Capture::wrote(const Storage& storage, size_t input) const {
  const Lock lock = global_lock();
  return storage.value() != inputs_[input].get();
}

CapturedOperation Capture::finish(std::span<const View> results) {
  const Runtime& runtime = Runtime::get();
  CapturedOperation captured{.draws = draws_};  // its storages must not be destroyed under the lock
  Lock lock = global_lock();
  const Origin now = origin();
  std::vector<ArrayRef> returned;
  for (const View& view : results) returned.push_back(Recording(*trace_, now).read(view));
  const Segment segment(trace_->nodes_before(trace_->end()));

  auto operation = std::make_shared<ops::Operation>();
  std::unordered_map<const Array*, uint32_t> operand_numbers;
  const auto operand = [&](Array* array) {
    const auto [entry, is_new] = operand_numbers.try_emplace(array, operation->operands.size());
    if (is_new) operation->operands.push_back(*array->type);
    if (is_new && operation->operands.size() > inputs_.size()) {
      captured.constants.push_back(
          std::make_unique<Storage>(trace_->device(), array->type->bytes()));
      captured.constants.back()->assign(array);
    }
    return entry->second;
  };
  for (const ArrayRef& input : inputs_) operand(input.get());
  hlo::Dims used;
  for (Array* input : segment.inputs) used.push_back(operand(input));
  hlo::Dims slots;
  for (const ArrayRef& array : returned) {
    slots.push_back(array->pending() ? array->slot : operand(array.get()) | graph::kInput);
  }

  captured.scalars.resize(segment.scalars.size());
  auto slot = segment.scalar_slots.begin();
  operation->weight = 0;
  for (const Node* node : segment.nodes) {
    operation->weight += node->operation->weight;
    for (const Scalar& scalar : node->scalars) {
      captured.scalars[*slot++] = {.value = scalar.value, .source = scalar.source};
    }
  }

  const bool empty = segment.nodes.empty();
  operation->name = name_;
  operation->is_captured = true;
  operation->scalar_count = segment.scalars.size();
  operation->arguments = {
      {.text = empty ? "" : segment.digests.back().hex()}, {.ints = used}, {.ints = slots}};
  const uint64_t shapeless_hash = empty ? 0 : segment.shapeless_hashes().back().high;
  std::vector<graph::Slot> computed;
  std::ranges::remove_copy_if(slots, std::back_inserter(computed), graph::is_input);
  graph::Graph graph = to_graph(segment, std::move(computed));

  const Unlocked unlocked(lock);
  graph = graph::run_passes(std::move(graph), runtime.dump_dir());
  operation->lower = [graph = std::move(graph), used, slots](ops::Op& op) {
    hlo::Values inputs;
    for (int64_t index : used) inputs.push_back(op.tensor(index));
    const hlo::Values values = lower_inline(graph, op.translation(), inputs, op.scalars());
    auto next = values.begin();
    hlo::Values outputs;
    for (int64_t at : slots)
      outputs.push_back(graph::is_input(at) ? op.tensor(at & ~graph::kInput) : *next++);
    return outputs;
  };
  operation->complete(runtime.target());
  operation->shapeless_hash ^= shapeless_hash;
  captured.operation = std::move(operation);
  return captured;
}

}  // namespace torch_tpu::trace
