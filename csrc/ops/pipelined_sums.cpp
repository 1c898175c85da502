#include "ops/pipelined_sums.h"

#include <algorithm>

#include "base/policy.h"
#include "hlo/slicing.h"
#include "hlo/uses.h"
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

// The ids of the values that only `x` needs, back to the products. None unless there is a product.
std::set<uint32_t> products_behind(Value x, const hlo::Uses& uses) {
  std::set<uint32_t> found;
  bool has_product = false;
  for (Values open{x}; !open.empty() && found.size() < policy::kLongestSearch;) {
    const Value value = open.back();
    open.pop_back();
    const Instruction* maker = x.builder().maker(value);
    if (maker == nullptr || uses.of(value).size() != 1) continue;
    const bool is_product = maker->op == "stablehlo.dot_general";
    if (!is_product && !maker->elementwise && maker->op != "stablehlo.reshape") continue;
    found.insert(value.id());
    has_product |= is_product;
    if (!is_product) open.insert(open.end(), maker->operands.begin(), maker->operands.end());
  }
  return has_product ? found : std::set<uint32_t>();
}

Value in_blocks(const Instruction& sum, const std::set<uint32_t>& computed) {
  const Value x = sum.operands[0];
  const int64_t size = x.numel() / x.size(-1) / policy::kSummedBlocks;
  Values blocks;
  for (int64_t i = 0; i < policy::kSummedBlocks; ++i) {
    Slicer slicer(i * size, size,
                  [&](Value y, Span /*rows*/) { return computed.contains(y.id()); });
    const Value block = reshape(slicer.part(x, {0, x.rank() - 1}), {size, x.size(-1)});
    blocks.push_back(emit_like(sum, {block}, {block.dims()})[0]);
  }
  return reshape(concatenate(blocks, 0), x.dims());
}

}  // namespace

Values with_pipelined_sums(Builder& builder, Values results) {
  const hlo::Uses uses(builder, results);
  std::map<uint32_t, Value> made;
  for (const Instruction* sum : uses.body()) {
    if (sum->op != "stablehlo.all_reduce") continue;
    const Value x = sum->operands[0];
    if (x.rank() < 2 || x.type().bytes() < policy::kLargeSumBytes ||
        x.numel() / x.size(-1) % policy::kSummedBlocks != 0) {
      continue;
    }
    const std::set<uint32_t> computed = products_behind(x, uses);
    builder.set_location(builder.location_of(*sum));
    if (!computed.empty()) made[sum->results[0].id()] = in_blocks(*sum, computed);
  }
  return made.empty() ? results : builder.substitute(made, std::move(results));
}

}  // namespace torch_tpu::ops
