#include "graph/capture.h"

#include <unordered_map>

#include "graph/recipe.h"
#include "graph/runtime.h"

namespace torch_tpu::graph {
namespace {

thread_local Capture* innermost = nullptr;

}  // namespace

Capture::Capture(int device, std::string name) : outer_(innermost), name_(std::move(name)) {
  Runtime::get().device(device);
  const Lock lock = lock_graph();
  trace_ = Trace::make(device, Trace::Kind::Captured);
  innermost = this;
}

Capture::~Capture() {
  innermost = outer_;
  if (outer_ != nullptr) outer_->needed_values |= needed_values;
  const Lock lock = lock_graph();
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
  const Lock lock = lock_graph();
  storage.assign(inputs_.emplace_back(ArrayRef::of(type, {})).get());
}

void Capture::add_number(Storage& storage, hlo::DType dtype) {
  auto operation = std::make_shared<ops::Operation>();
  operation->name = "aten::scalar_tensor";
  operation->scalar_count = 1;
  operation->lower = [dtype](ops::Op& op) { return hlo::Values{op.scalar(0, dtype)}; };
  operation->complete(Runtime::get().target());
  const Lock lock = lock_graph();
  const Origin now = origin();
  const Scalar number{.source = ++numbers_};
  storage.assign(Recording(*trace_, now).add(operation, {}, {&number, 1}).results[0]);
}

std::array<Scalar, 2> Capture::draw() {
  const uint32_t before = numbers_ + (2 * draws_++);
  return {Scalar{.source = before + 1}, Scalar{.source = before + 2}};
}

bool Capture::wrote(const Storage& storage, size_t input) const {
  const Lock lock = lock_graph();
  return storage.value() != inputs_[input].get();
}

CapturedGraph Capture::finish(std::span<const View> results) {
  const ops::Target& target = Runtime::get().target();
  CapturedGraph captured{.draws = draws_};  // its storages must not be destroyed under the lock
  const Lock lock = lock_graph();
  const Origin now = origin();
  std::vector<ArrayRef> returned;
  for (const View& view : results) returned.push_back(Recording(*trace_, now).read(view));
  const Cut cut(trace_->nodes_before(trace_->end()));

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
  for (Array* input : cut.inputs) used.push_back(operand(input));
  hlo::Dims slots;
  for (const ArrayRef& array : returned) {
    slots.push_back(array->pending() ? array->slot : operand(array.get()) | Cut::kInput);
  }

  captured.scalars.resize(cut.scalars.size());
  auto slot = cut.scalar_slots.begin();
  operation->weight = 0;
  for (const Node* node : cut.nodes) {
    operation->weight += node->operation->weight;
    for (const Scalar& scalar : node->scalars) {
      captured.scalars[*slot++] = {.value = scalar.value, .source = scalar.source};
    }
  }

  const bool empty = cut.nodes.empty();
  operation->name = name_;
  operation->is_captured = true;
  operation->scalar_count = cut.scalars.size();
  operation->arguments = {
      {.text = empty ? "" : cut.digests.back().hex()}, {.ints = used}, {.ints = slots}};
  operation->lower = [recipe = std::make_shared<Recipe>(cut), used, slots](ops::Op& op) {
    hlo::Values inputs;
    for (int64_t index : used) inputs.push_back(op.tensor(index));
    const hlo::Values values = recipe->lower(op.translation(), inputs, op.scalars());
    hlo::Values outputs;
    for (int64_t at : slots) {
      outputs.push_back((at & Cut::kInput) != 0 ? op.tensor(at & ~Cut::kInput) : values[at]);
    }
    return outputs;
  };
  operation->complete(target);
  if (!empty) operation->form ^= cut.forms().back().high;
  captured.operation = std::move(operation);
  return captured;
}

}  // namespace torch_tpu::graph
