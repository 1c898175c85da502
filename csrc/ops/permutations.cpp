#include "ops/permutations.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/policy.h"
#include "hlo/slicing.h"

namespace torch_tpu::ops {
namespace {

// The length of the axis within which a sort or a top_k gave these positions, or else 0.
int64_t sorted_length(Value x) {
  const Instruction* maker = x.builder().maker(x);
  if (maker == nullptr) return 0;
  const size_t place = x.id() - maker->results[0].id();
  if (maker->op == "chlo.top_k") return place == 1 ? maker->operands[0].size(-1) : 0;
  if (maker->op != "stablehlo.sort") return 0;
  const Instruction* carried = x.builder().made_by(maker->operands[place], "stablehlo.iota");
  return carried != nullptr && carried->axes == maker->axes ? x.size(maker->axes[0]) : 0;
}

// Whether it is a permutation of its own places.
bool is_order(Value x) { return x.rank() == 1 && x.numel() > 0 && sorted_length(x) == x.numel(); }

// Before it was widened.
Value narrowest(Value x) {
  const Instruction* step = x.builder().made_by(x, "stablehlo.convert");
  if (step == nullptr) return x;
  const DType from = step->operands[0].dtype();
  const bool is_exact = x.dtype() == DType::F32 ? from == DType::BF16 || from == DType::F16
                                                : x.dtype() == DType::I64 && from == DType::I32;
  return is_exact ? narrowest(step->operands[0]) : x;
}

// Computes a value again from an iota, if it is an elementwise function of one order and numbers.
class Unsorter {
 public:
  Value of(Value x) {
    if (const auto made = made_.find(x.id()); made != made_.end()) return made->second;
    const Instruction* maker = x.builder().maker(x);
    if (maker == nullptr || ++steps_ > policy::kLongestSearch) return {};
    if (maker->op == "stablehlo.broadcast_in_dim" && maker->operands[0].rank() == 0) return x;
    if (is_order(x)) {
      if (std::exchange(has_order_, true)) return {};
      return made_[x.id()] = iota_like(x, 0);
    }
    if (!maker->elementwise) return {};
    Values operands;
    for (Value operand : maker->operands) {
      if (!operands.emplace_back(of(operand))) return {};
    }
    return made_[x.id()] = has_order_ ? emit_like(*maker, operands, {x.dims()})[0] : x;
  }

 private:
  std::map<uint32_t, Value> made_;
  size_t steps_ = 0;
  bool has_order_ = false;
};

}  // namespace

bool are_sorted_places(Value index, int64_t size) {
  constexpr std::array kMoves{"stablehlo.reshape", "stablehlo.transpose", "stablehlo.slice",
                              "stablehlo.broadcast_in_dim"};
  for (size_t steps = 0; steps < policy::kLongestSearch; ++steps) {
    index = narrowest(index);
    const Instruction* maker = index.builder().maker(index);
    if (maker == nullptr || std::ranges::find(kMoves, maker->op) == kMoves.end()) break;
    index = maker->operands[0];
  }
  const int64_t length = sorted_length(index);
  return length > 0 && length <= size;
}

Value in_any_order(Value x) {
  const Value unsorted = x.rank() == 1 ? Unsorter().of(x) : Value{};
  return unsorted ? unsorted : x;
}

bool names_each_evenly(const Op& op, Value index, int64_t size) {
  if (!op.target().has_matrix_unit || size == 0 || index.numel() % size != 0) return false;
  const int64_t times = index.numel() / size;
  if (is_order(narrowest(index))) return times == 1;
  const Values division = op.builder().annotation(index, kQuotient);
  if (division.empty() || !is_order(narrowest(division[0])) || times > policy::kMostGathers)
    return false;
  const auto divisor = op.translation().known_scalar(division[1]);
  if (!divisor || divisor->second != Number::of(times)) return false;
  op.translation().assume_scalar(divisor->first);
  return true;
}

// The sort is stable, so each place gets its updates in the order that the CPU takes them.
Value scatter_evenly(Value x, int64_t axis, Value index, Value updates, const Combiner& combine) {
  const auto less = [](const Values& a, const Values& b) { return a[0] < b[0]; };
  const int64_t times = index.numel() / x.size(axis);
  const Value sources =
      reshape(sort({index, iota_like(index, 0)}, 0, less)[1], {x.size(axis), times});
  for (int64_t i = 0; i < times; ++i) {
    const Value slices = gather(narrowest(updates), slice_in_dim(sources, 1, i, i + 1),
                                slices_along(axis, x.rank(), 1));
    x = combine(x, convert(slices, x.dtype()));
  }
  return x;
}

}  // namespace torch_tpu::ops
