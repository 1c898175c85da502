#include "ops/overwrite.h"

#include <set>

#include "base/policy.h"
#include "hlo/ops.h"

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

Value without_reshapes(Value x) {
  while (const Instruction* step = x.builder().made_by(x, "stablehlo.reshape"))
    x = step->operands[0];
  return x;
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

}  // namespace

Value written_if(Value holds, Value written, Value before) {
  const Instruction* write = written.builder().maker(without_reshapes(written));
  const auto updates_before = [&](std::string_view op) {
    return write != nullptr && write->op == op &&
           without_reshapes(write->operands[0]).id() == without_reshapes(before).id();
  };
  if (updates_before("stablehlo.dynamic_update_slice")) {
    const Value base = write->operands[0];
    const Value update = write->operands[1];
    const hlo::Values starts(write->operands.begin() + 2, write->operands.end());
    const Value chosen = select(holds, update, dynamic_slice(base, starts, update.dims()));
    return reshape(dynamic_update_slice(base, chosen, starts), written.dims());
  }
  if (updates_before("stablehlo.scatter")) {
    Instruction scatter = *write;
    scatter.results.clear();
    scatter.operands[1] = select(holds, scatter.operands[1], -1);  // which XLA skips
    return reshape(written.builder().emit(std::move(scatter), {write->results[0].type()})[0],
                   written.dims());
  }
  return select(holds, written, before);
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
