#include "ops/overwrite.h"

#include <set>

#include "base/policy.h"
#include "hlo/subarray.h"

namespace torch_tpu::ops {
namespace {

using hlo::Instruction, hlo::Value;

bool is_one_number(Value x) {
  const Instruction* spread = x.builder().made_by(x, "stablehlo.broadcast_in_dim");
  return spread != nullptr && spread->operands[0].rank() == 0;
}

// Whether `update` may come, by ops that can be fused, from a buffer that could be `x`'s. XLA
// merges equal values, so any of that size could. A long search gives up with yes.
bool may_read(Value update, Value x) {
  std::set<uint32_t> seen;
  for (hlo::Values left{update}; !left.empty();) {
    const Value value = left.back();
    left.pop_back();
    if (is_one_number(value) || !seen.insert(value.id()).second) continue;
    if (seen.size() > policy::kLongestSearch ||
        (value.numel() == x.numel() && value.dtype() == x.dtype()))
      return true;
    const Instruction* maker = value.builder().maker(value);
    if (maker != nullptr && maker->op != "stablehlo.dot_general" &&
        maker->op != "stablehlo.convolution") {
      left.insert(left.end(), maker->operands.begin(), maker->operands.end());
    }
  }
  return false;
}

// See hlo/separate_updates.h for the fault. Its remedy is not known to suit libtpu.
bool may_race(Value x, Value update) {
  const Instruction* maker = x.builder().maker(x);
  return maker != nullptr && maker->op != "stablehlo.dynamic_update_slice" && !is_one_number(x) &&
         may_read(update, x);
}

// A slice's gradient is written into zeros. As padding it fuses with what uses it.
Value among_zeros(Value x, Value update, const hlo::Values& starts) {
  const hlo::Builder& builder = x.builder();
  const auto literal = [&](Value each) -> std::optional<int64_t> {
    const Instruction* constant = builder.made_by(each, "stablehlo.constant");
    if (constant == nullptr || constant->amounts.empty()) return std::nullopt;
    return constant->amounts[0];
  };
  Value fill = without_reshapes(x);
  for (const char* op : {"stablehlo.broadcast_in_dim", "stablehlo.convert"}) {
    if (const Instruction* step = builder.made_by(fill, op)) fill = step->operands[0];
  }
  if (literal(fill) != 0 || !is_float(x.dtype()) || byte_size(x.dtype()) == 1) return {};
  hlo::Dims low;
  hlo::Dims high;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const std::optional<int64_t> start = literal(starts[axis]);
    if (!start) return {};
    low.push_back(*start);
    high.push_back(x.size(axis) - update.size(axis) - *start);
  }
  return pad(update, 0, low, high);
}

// The writes to parts of `before` that lead to `written`, the last first. Empty if others do too.
std::vector<const Instruction*> partial_writes(Value written, Value before) {
  std::vector<const Instruction*> writes;
  for (Value x = without_reshapes(written); x.id() != without_reshapes(before).id();) {
    const Instruction* write = x.builder().maker(x);
    if (write == nullptr ||
        (write->op != "stablehlo.dynamic_update_slice" && write->op != "stablehlo.scatter"))
      return {};
    writes.push_back(write);
    x = without_reshapes(write->operands[0]);
  }
  return writes;
}

// The second operand with which such a write changes nothing unless `holds`.
Value guarded_operand(Value holds, const Instruction& write) {
  const Value operand = write.operands[1];
  if (write.op == "stablehlo.scatter") return select(holds, operand, -1);  // which XLA skips
  const hlo::Values starts(write.operands.begin() + 2, write.operands.end());
  return select(holds, operand, dynamic_slice(write.operands[0], starts, operand.dims()));
}

}  // namespace

Value written_if(Value holds, Value written, Value before) {
  const std::vector<const Instruction*> writes = partial_writes(written, before);
  if (writes.size() != 1) return select(holds, written, before);
  Instruction write = *writes[0];
  write.results.clear();
  write.operands[1] = guarded_operand(holds, write);
  return reshape(written.builder().emit(std::move(write), {writes[0]->results[0].type()})[0],
                 written.dims());
}

bool guard_partial_writes(const hlo::Values& checks, Value written, Value before) {
  const std::vector<const Instruction*> writes = partial_writes(written, before);
  for (const Instruction* write : writes) {
    written.builder().replace_operand(*write, 1, [&] {
      Value holds;
      for (Value check : checks) {
        if (check.id() < write->results[0].id()) holds = holds ? holds & check : check;
      }
      return holds ? guarded_operand(holds, *write) : write->operands[1];
    });
  }
  return !writes.empty();
}

Value overwrite(const Op& op, Value x, Value update, const hlo::Values& starts) {
  if (const Value padded = among_zeros(x, update, starts)) return padded;
  if (!op.target().overwrites_early || x.dims() == update.dims() || !may_race(x, update)) {
    return dynamic_update_slice(x, update, starts);
  }
  const auto flags = [&](Value like, bool flag) {
    return full(op.builder(), {hlo::DType::Bool, like.dims()}, flag);
  };
  return select(dynamic_update_slice(flags(x, false), flags(update, true), starts),
                dynamic_update_slice(full_like(x, 0), update, starts), x);
}

}  // namespace torch_tpu::ops
