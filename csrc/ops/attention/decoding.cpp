// Attention of a few queries over a cache, which reads only as far as the mask lets any of them
// see.
#include <bit>

#include "base/policy.h"
#include "hlo/slicing.h"
#include "ops/attention/attention.h"

namespace torch_tpu::ops {
namespace {

constexpr int64_t kPositions = 2;

// The batch has no say, so that one padded program can serve all its sizes.
int64_t keys_in_a_block(const Target& target, const Attention& attention) {
  const Value key = attention.key;
  const int64_t bytes =
      key.size(1) * (key.size(3) + attention.value.size(3)) * byte_size(key.dtype());
  const auto [fewest, enough] = target.has_matrix_unit ? policy::kKeyBlockOnMatrixUnits  //
                                                       : policy::kKeyBlock;
  return std::max<int64_t>(fewest, std::bit_floor<uint64_t>(enough / bytes));
}

bool only_rearranges(const Instruction& instruction) {
  return instruction.op == "stablehlo.reshape" || instruction.op == "stablehlo.transpose" ||
         instruction.op == "stablehlo.broadcast_in_dim";
}

// Such a cache has no room to spare.
bool is_appended_to(Value cache) {
  const Instruction* maker = cache.builder().maker(cache);
  while (maker != nullptr && only_rearranges(*maker))
    maker = cache.builder().maker(maker->operands[0]);
  return maker != nullptr && maker->op == "stablehlo.concatenate";
}

// For each key, whether its weight may be other than 0 for any query. Libraries hide a key by
// adding the least finite number, which leaves nothing of it unless its whole row is like that.
Value live_keys(Value mask) {
  constexpr double kHidden = -1e38, kSeen = -1e37;
  if (mask.dtype() == DType::Bool) return any(mask, {0, 1, 2});
  const Value bias = widen(mask);
  const Value has_others = unreduce(any(bias > kSeen, {3}), bias, {3});
  return any(~(eq(bias, -kInfinity) | ((bias < kHidden) & has_others)), {0, 1, 2});
}

}  // namespace

bool is_decoding(const Target& target, const Attention& attention) {
  const Mask& mask = attention.mask;
  const int64_t keys = attention.key.size(kPositions);
  return attention.query.size(2) <= policy::kMostDecodedQueries && mask.rest &&
         mask.rest.size(3) == keys && !mask.band.before && !mask.band.after && !mask.query_ids &&
         !attention.scores && attention.dropout == 0 && keys > keys_in_a_block(target, attention) &&
         !is_appended_to(attention.key);
}

Attended attend_to_live_keys(const Target& target, const Attention& attention) {
  const int64_t keys = attention.key.size(kPositions);
  const int64_t size = keys_in_a_block(target, attention);
  const Value live = live_keys(attention.mask.rest);
  const Value blocks = iota_like(live, 0) / size;
  const int64_t all_blocks = ((keys - 1) / size) + 1;
  const Value first = reduce_min(select(live, blocks, all_blocks), {0});
  const Value end = reduce_max(select(live, blocks + 1, 0), {0});

  // A cache that is repeated for each head, or scaled, is so a block at a time.
  const auto recomputes = [](Value x, Span) {
    const Instruction& maker = *x.builder().maker(x);
    return maker.elementwise || only_rearranges(maker);
  };
  // The bound tells the chip model how many trips there may be.
  return attend_block_by_block(
      target, attention, minimum(end - first, all_blocks), [&](Value trip) {
        const Value due = (first + trip) * size;
        const Value start = minimum(due, keys - size);
        Slicer slicer(start, size, recomputes);
        Attention block = attention;
        block.key = slicer.part(attention.key, {kPositions, kPositions + 1});
        block.value = slicer.part(attention.value, {kPositions, kPositions + 1});
        const Value mask = dynamic_slice_in_dim(attention.mask.rest, 3, start, size);
        block.mask.rest = select(iota_like(mask, 3) + start >= due, mask, lowest(mask.dtype()));
        return block;
      });
}

}  // namespace torch_tpu::ops
