#include "trace/recording.h"

#include <algorithm>
#include <array>

#include "base/memo.h"
#include "base/policy.h"
#include "runtime/memory_pressure.h"
#include "runtime/runtime.h"
#include "trace/snapshot.h"
#include "trace/trace.h"
#include "trace/view_plan.h"

namespace torch_tpu::trace {
namespace {

using hlo::Type;

struct Step {
  std::shared_ptr<const ops::Operation> operation;
  std::vector<Scalar> scalars;
};

enum class Access : uint8_t { Zeros, Read, Write, Overwrite };

Digest key_of(Access access, const View& view, ViewPlan::Parts parts,
              std::span<Array* const> operands) {
  Digest key;
  key.add(static_cast<uint64_t>(access) | static_cast<uint64_t>(view.dtype) << 8 |
          (view.conjugate ? 1U << 16 : 0) | (view.negative ? 1U << 17 : 0) |
          static_cast<uint64_t>(parts) << 18);
  key.add(view.sizes).add(view.strides).add(view.offset).add(view.storage->bytes());
  for (const Array* operand : operands) {
    key.add(static_cast<uint64_t>(operand->type->dtype)).add(operand->type->dims);
  }
  return key;
}

Step make_step(Access access, const View& view, ViewPlan::Parts parts, const Type& stored,
               std::span<Array* const> operands) {
  auto operation = std::make_shared<ops::Operation>();
  for (const Array* operand : operands) operation->operands.push_back(*operand->type);
  Step step{operation, {}};
  if (access == Access::Zeros) {
    operation->name = "aten::empty";
    operation->lower = [stored](ops::Op& op) { return hlo::Values{full(op.builder(), stored, 0)}; };
  } else {
    const ViewPlan plan(view, stored, parts);
    step.scalars = plan.scalars();
    operation->name = access == Access::Read ? "aten::as_strided" : "aten::copy_";
    operation->arguments = plan.structure();
    operation->scalar_count = step.scalars.size();
    operation->lower = [plan, access](ops::Op& op) -> hlo::Values {
      if (access == Access::Read) return {plan.read(op, op.tensor(0))};
      return {plan.write(op, access == Access::Write ? op.tensor(1) : hlo::Value{}, op.tensor(0))};
    };
  }
  operation->complete(Runtime::get().target());
  return step;
}

// A write can go straight to its storage if the program knows that it has the offsets of the read
// before it. A captured graph's never change, so there it is enough that they are equal.
std::vector<Scalar> shared_offsets(const Recording& recording, std::vector<Scalar> offsets) {
  constexpr uint64_t kOfViews = uint64_t{1} << 63, kMostAxes = 128;
  const bool is_captured = recording.trace().kind() == Trace::Kind::Captured;
  for (uint64_t i = 0; i < offsets.size(); ++i) {
    offsets[i].shared =
        kOfViews | (is_captured ? offsets[i].value.integer : (recording.start() * kMostAxes) + i);
  }
  return offsets;
}

bool is_same(const View& a, const View& b) {
  return a.storage == b.storage && a.offset == b.offset && a.dtype == b.dtype &&
         std::ranges::equal(a.sizes, b.sizes) && std::ranges::equal(a.strides, b.strides);
}

// `stored` is called only when the step is new, and must depend on nothing but what the key holds.
ArrayRef take_step(const Recording& recording, Access access, const View& view,
                   std::span<Array* const> operands, const auto& stored,
                   const Type* kept = nullptr) {
  static auto& steps = *new Memo<Step>(policy::kSignatures);
  using enum ViewPlan::Parts;
  const ViewPlan::Parts pending = recording.trace().steps.repeating() ? Assumed : Fixed;
  const ViewPlan::Parts parts = view.storage->pending() ? pending : Moving;
  Digest key = key_of(access, view, parts, operands);
  if (kept != nullptr) key.add(kept->dims);
  const Step* step = steps.find(key);
  if (step == nullptr)
    step = &steps.insert(key, make_step(access, view, parts, stored(), operands));
  if (step->scalars.empty() || !recording.shares_offsets(view))
    return ArrayRef(recording.add(step->operation, operands, step->scalars).results[0]);
  return ArrayRef(recording.add(step->operation, operands, shared_offsets(recording, step->scalars))
                      .results[0]);
}

bool is_plainly(const View& view, const Type& type) {
  return view.offset == 0 && view.dtype == type.dtype && !view.conjugate && !view.negative &&
         std::ranges::equal(view.sizes, type.dims) && view.contiguous();
}

// What a storage becomes when this view is the first to say.
Type first_type(const View& view) {
  if (view.whole()) return view.stored_type();
  const int64_t size = byte_size(view.dtype);
  if (const hlo::Dims& dims = view.storage->allocated_as;
      !dims.empty() && hlo::product(dims) * size == view.storage->bytes())
    return {view.dtype, dims};
  if (view.storage->bytes() % size != 0) return {hlo::DType::U8, {view.storage->bytes()}};
  return {view.dtype, {view.storage->bytes() / size}};
}

void note_initial_state(std::span<const View> operands, std::span<const View> results) {
  for (const View& result : results) {
    Array* updated = result.storage->value();
    if (updated != nullptr &&
        std::ranges::find(operands, result.storage, &View::storage) != operands.end()) {
      updated->initial_state = updated->fresh;
    }
  }
}

}  // namespace

Array* Call::foreign_value(const Trace* trace) const {
  const auto foreign = [&](const View& view) {
    return view.storage->pending() && view.storage->value()->producer->trace != trace;
  };
  for (const View& view : operands) {
    if (foreign(view)) return view.storage->value();
  }
  for (const View& view : results) {
    if (foreign(view) && !view.whole()) return view.storage->value();
  }
  return nullptr;
}

Recording::Recording(Trace& trace, const Origin& origin)
    : trace_(trace), origin_(origin), start_(trace.end()) {}

Node& Recording::add(std::shared_ptr<const ops::Operation> operation,
                     std::span<Array* const> operands, std::span<const Scalar> scalars) const {
  Node& node = Node::make(std::move(operation), operands, scalars);
  node.site = origin_.site;
  node.taped = origin_.taped;
  node.backward = origin_.in_backward();
  node.recomputed = origin_.recomputed;
  node.alone = origin_.alone && node.operation->peers;
  trace_.append(node);
  return node;
}

void Recording::apply(const std::shared_ptr<const ops::Operation>& operation, const Call& call,
                      std::span<const Scalar> scalars) const {
  if (!call.operands.empty() && is_same(call.operands[0], call.results[0]))
    updated_ = call.results.data();
  ArrayRefs values;
  for (const View& view : call.operands) values.push_back(read(view));
  if (!call.origin.taped && !call.origin.in_backward())
    note_initial_state(call.operands, call.results);
  ArrayRefs computed;
  for (Array* result : add(operation, values, scalars).results)
    computed.push_back(ArrayRef(result));
  for (size_t i = 0; i < call.results.size(); ++i) write(call.results[i], computed[i]);
}

bool Recording::shares_offsets(const View& view) const {
  return trace_.kind() == Trace::Kind::Captured ||
         (updated_ != nullptr && is_same(view, *updated_));
}

void Recording::copy(const View& to, const View& from) const {
  // Values are immutable, so a clone, or a copy of a storage as bytes, only shares one.
  if (to.dtype == from.dtype && to.conjugate == from.conjugate && to.negative == from.negative &&
      std::ranges::equal(to.sizes, from.sizes) && std::ranges::equal(to.strides, from.strides) &&
      to.whole() && from.whole() && may_share(*to.storage, from.storage->value())) {
    to.storage->share(*from.storage);
  } else {
    write(to, read(from).get());
  }
}

ArrayRef Recording::contents(const View& view) const {
  Storage& storage = *view.storage;
  if (const auto staged = storage.staged) {
    Type type = first_type(view);
    const auto is_flag = [](std::byte byte) { return byte <= std::byte{1}; };
    if (type.dtype == hlo::DType::Bool && !std::ranges::all_of(*staged, is_flag)) {
      type.dtype = hlo::DType::U8;
    }
    const ArrayRef value =
        ArrayRef::of(type, upload_with_room(storage.device(), type, {staged->data(), staged}));
    value->uploaded = true;
    storage.assign(value.get());
  }
  if (storage.value() == nullptr) {
    const Type type = first_type(view);
    const auto stored = [&]() -> const Type& { return type; };
    storage.assign(take_step(*this, Access::Zeros, view, {}, stored, &type).get());
  }
  check_usable(*storage.value());
  return ArrayRef(storage.value());
}

ArrayRef Recording::read(const View& view) const {
  if (view.numel() == 0) {
    return take_step(*this, Access::Zeros, view, {},
                     [&] { return Type{view.dtype, {view.sizes.begin(), view.sizes.end()}}; });
  }
  ArrayRef stored = contents(view);
  if (is_plainly(view, *stored->type) && stored->type->bytes() <= view.storage->bytes())
    return stored;
  return take_step(*this, Access::Read, view, std::array{stored.get()},
                   [&] { return *stored->type; });
}

bool Recording::may_share(const Storage& storage, const Array* value) const {
  if (storage.value() == nullptr || value == nullptr || value == storage.value()) return true;
  return !value->pending() || (value->replaces == 0 && value->producer->position + 1 >= start_);
}

void Recording::write(const View& view, Array* value) const {
  if (view.numel() == 0) return;
  Storage& storage = *view.storage;
  if (!view.whole()) {
    const ArrayRef stored = contents(view);
    storage.assign(take_step(*this, Access::Write, view, std::array{value, stored.get()}, [&] {
                     return *stored->type;
                   }).get());
    return;
  }
  // A storage keeps its type where it can, so that one step of a loop leaves what the next expects.
  const Type* kept = storage.value() == nullptr ? nullptr : storage.value()->type.get();
  if (kept != nullptr && (kept->dtype != view.dtype || kept->numel() != view.numel()))
    kept = nullptr;
  if (is_plainly(view, *value->type) && (kept == nullptr || kept->dims == value->type->dims) &&
      may_share(storage, value)) {
    storage.assign(value);
    return;
  }
  const auto stored = [&] { return kept == nullptr ? view.stored_type() : *kept; };
  const ArrayRef written =
      take_step(*this, Access::Overwrite, view, std::array{value}, stored, kept);
  written->fresh = value->fresh && value->pending();
  storage.assign(written.get());
}

}  // namespace torch_tpu::trace
