// Attention and its gradient in plain ops, a block of queries at a time.
#include <algorithm>

#include "hlo/slicing.h"
#include "ops/attention/attention.h"
#include "ops/linalg/matmul.h"
#include "ops/random/draws.h"

namespace torch_tpu::ops {
namespace {

// Queries and scores are [batch, key head, query head within it, query, ...]; keys and values are
// [batch, key head, key, feature].
constexpr int64_t kQueryAxis = 3;
constexpr int64_t kKeyAxis = 2;
constexpr int64_t kLastAxis = 4;
constexpr int64_t kBlock = 256;
constexpr int64_t kMostHeldScores = 1 << 24;  // what fits the chip's fast memory

struct Stretch {
  Term start;  // a Value inside a loop
  int64_t size;

  Value of(Value x, int64_t axis) const {
    if (start.integer) return slice_in_dim(x, axis, *start.integer, *start.integer + size);
    return dynamic_slice_in_dim(x, axis, start.value, size);
  }
  Value places(Value x, int64_t axis) const {
    return start.integer == 0 ? iota_like(x, axis) : iota_like(x, axis) + start;
  }
};

// Some queries, and the keys that they may see.
struct Block {
  Stretch queries, keys;

  Value rows(Value x) const { return queries.of(x, kQueryAxis); }
  Value seen(Value x) const { return keys.of(x, kKeyAxis); }
};

// What a block gives: tensors with a row for each of its queries, and terms of sums over all
// blocks, with a row for each of its keys.
struct Shares {
  Values rows, sums;
};

using BlockWork = std::function<Shares(const Block&)>;

// `trips` blocks of the queries from `start` on, in a loop that holds the scores of one at a time.
// Their keys lie within `all`, and `keys` finds them from a block's first query.
Shares in_a_loop(Builder& builder, int64_t start, int64_t trips, const Stretch& all,
                 const std::function<Stretch(Value)>& keys, const BlockWork& work) {
  Values state{constant(builder, DType::I32, 0)};
  const Shares sample = work({{state[0], kBlock}, keys(state[0])});  // only for its types
  const auto add_zeros = [&](Value like, int64_t axis, int64_t size) {
    Type type = like.type();
    type.dims[axis] = size;
    state.push_back(full(builder, type, 0));
  };
  for (Value rows : sample.rows) add_zeros(rows, kQueryAxis, trips * kBlock);
  for (Value sum : sample.sums) add_zeros(sum, kKeyAxis, all.size);
  state = while_loop(
      state, [&](const Values& s) { return s[0] < trips; },
      [&](const Values& s) {
        const Value offset = s[0] * kBlock;
        const Value first = offset + start;
        const Block block{{first, kBlock}, keys(first)};
        const Shares shares = work(block);
        Values next{s[0] + 1};
        for (Value rows : shares.rows) {
          next.push_back(dynamic_update_slice_in_dim(s[next.size()], rows, kQueryAxis, offset));
        }
        for (Value term : shares.sums) {
          const Value sum = s[next.size()];
          const Value place = block.keys.start.value ? block.keys.start - all.start : Value{};
          next.push_back(place ? dynamic_update_slice_in_dim(
                                     sum, Stretch{place, block.keys.size}.of(sum, kKeyAxis) + term,
                                     kKeyAxis, place)
                               : sum + term);
        }
        return next;
      });
  const auto sums = state.end() - std::ssize(sample.sums);
  return {{state.begin() + 1, sums}, {sums, state.end()}};
}

Value per_row(Value rows, Value x) { return unreduce(rows, x, {kLastAxis}); }

// The sum of the values, each weighted by exp(score - top), and that of the weights.
struct Weighted {
  Value sum, total, top;
  Value blind;  // where a query sees no key

  // Each member of Attended.
  Values normalized(DType dtype) const {
    const Value divisor = select(blind, 1, total);
    return {convert(sum / unreduce(divisor, sum, {sum.rank() - 1}), dtype), top + log(divisor),
            top};
  }
};

Value ungrouped(Value x) {
  return reshape(x, concat({x.size(0), x.size(1) * x.size(2)}, take(x.dims(), range(3, x.rank()))));
}

// A block of an array that broadcasts to [batch, head, query, key]. What is computed for each query
// and key is computed for the block alone.
Value block_of(Value x, const Block& block) {
  const int64_t keys = x.size(3);
  const uint32_t first_new = x.builder().value_count();
  const auto has_keys = [&](Value each, Span queries) {
    return keys > 1 && contains(take(each.dims(), other_axes(each.rank(), queries.axes())), keys);
  };
  const auto has_queries = [&](Value each, Span) { return each.id() >= first_new; };
  if (x.size(2) > 1) x = Slicer(block.queries.start, block.queries.size, has_keys).part(x, {2, 3});
  return keys > 1 ? Slicer(block.keys.start, block.keys.size, has_queries).part(x, {3, 4}) : x;
}

class Blocks {
 public:
  Blocks(const Target& target, const Attention& attention)
      : target_(target), of_(attention), query_(grouped(attention.query)) {}

  Value grouped(Value x) const {
    const int64_t heads = of_.key.size(1);
    return reshape(
        x, concat({x.size(0), heads, x.size(1) / heads}, take(x.dims(), range(2, x.rank()))));
  }

  // A band goes in a few runs of queries, which skips most of the keys that are masked. A run with
  // too many scores to hold is itself a loop over blocks, along which a narrow band's keys slide.
  Shares over_blocks(const BlockWork& work) const {
    constexpr int64_t kMostRuns = 4;
    constexpr int64_t kMostScores = 2048 * 2048;  // for each head
    const std::optional<int64_t> before = of_.mask.band.before;
    const std::optional<int64_t> after = of_.mask.band.after;
    const int64_t queries = query_.size(kQueryAxis);
    const int64_t all_keys = of_.key.size(kKeyAxis);
    const int64_t window = before && after ? std::max(*before + *after, 0L) + kBlock : all_keys;
    const bool loops = queries * all_keys > kMostScores;
    const bool slides = loops && 2 * window <= all_keys;
    const int64_t run = (before || after) && !slides
                            ? ((queries - 1) / (kMostRuns * kBlock) * kBlock) + kBlock
                            : queries;
    std::vector<Shares> parts;
    const auto add = [&](Shares shares, const Stretch& keys) {
      const int64_t first = keys.start.integer.value_or(0);
      for (Value& sum : shares.sums)
        sum = pad_in_dim(sum, 0, kKeyAxis, first, all_keys - first - keys.size);
      parts.push_back(std::move(shares));
    };
    for (int64_t start = 0; start < queries;) {
      const int64_t end = std::min(start + run, queries);
      if (const int64_t trips = (end - start) / kBlock; loops && trips > 1) {
        const Stretch all = slides ? Stretch{0, all_keys} : keys_for(start, end);
        const auto keys = [&](Value first) {
          return slides ? Stretch{clamp(0, first - before.value_or(0), all_keys - window), window}
                        : all;
        };
        add(in_a_loop(query_.builder(), start, trips, all, keys, work), all);
        start += trips * kBlock;
      }
      if (start < end)
        add(work({{start, end - start}, keys_for(start, end)}), keys_for(start, end));
      start = end;
    }
    return joined(parts);
  }

  Value scores(const Block& block, Value queries) const {
    const Mask& mask = of_.mask;
    Value scores = of_.scores ? grouped(block_of(of_.scores, block))
                              : against(queries, block.seen(of_.key)) * of_.scale;
    if (!of_.scores && of_.cap != 0) scores = tanh(scores / of_.cap) * of_.cap;
    Value seen;
    const auto restrict = [&](Value holds) { seen = seen ? seen & holds : holds; };
    if (mask.rest) {
      const Dims dims{of_.query.size(0), of_.query.size(1), block.queries.size, block.keys.size};
      const Value rest = grouped(broadcast_to(block_of(mask.rest, block), dims));
      if (rest.dtype() == DType::Bool) {
        restrict(rest);
      } else {
        scores = scores + convert(rest, scores.dtype());
      }
    }
    const Value key = block.keys.places(scores, kLastAxis);
    const Value query = block.queries.places(scores, kQueryAxis);
    if (const auto after = mask.band.after) restrict(key <= (*after == 0 ? query : query + *after));
    if (const auto before = mask.band.before) restrict(key >= query - *before);
    if (mask.query_ids) {
      restrict(
          eq(broadcast_in_dim(block.queries.of(mask.query_ids, 1), scores.dims(), {0, kQueryAxis}),
             broadcast_in_dim(block.keys.of(mask.key_ids, 1), scores.dims(), {0, kLastAxis})));
    }
    return seen ? select(seen, scores, lowest(scores.dtype())) : scores;
  }

  // A draw depends on its score's place alone, since the backward pass may have other blocks.
  Value dropped(Value weights, const Block& block) const {
    if (of_.dropout == 0) return weights;
    const auto word = [](Value x) { return convert(x, DType::U32); };
    Value row = word(iota_like(weights, 0));
    for (int64_t axis : {1, 2}) row = row * weights.size(axis) + word(iota_like(weights, axis));
    row = row * query_.size(kQueryAxis) + word(block.queries.places(weights, kQueryAxis));
    const RandomBits bits =
        threefry(of_.random, {word(block.keys.places(weights, kLastAxis)), row});
    const Value kept = fractions(bits, significand_bits(weights.dtype())) >= of_.dropout;
    return select(kept, weights * (of_.dropout < 1 ? 1 / (1 - of_.dropout) : 0), 0);
  }

  Weighted weigh(const Block& block) const {
    const Value queries = block.rows(query_);
    Value logits = scores(block, queries);
    // A lone row, as in decoding, goes to the vector unit.
    const bool in_one_product =
        target_.has_matrix_unit && of_.dropout == 0 && count(queries, {2, kQueryAxis}) > 1;
    Value top = reduce_max(logits, {kLastAxis});
    if (in_one_product && of_.precision == Precision::Default && !of_.scores &&
        logits.numel() > kMostHeldScores) {
      // Computed again, the scores fuse into the product with the values and are never written out.
      const Values again = optimization_barrier({queries, top});
      logits = scores(block, again[0]);
      top = again[1];
    }
    const Value blind = eq(top, lowest(top.dtype()));
    const Value weights = exp(logits - per_row(select(blind, 0, top), logits));
    Value sum;
    Value total;
    if (in_one_product) {
      // A column of ones beside the values sums the weights, with no pass of its own.
      const int64_t width = of_.value.size(-1);
      const Value both = mix(weights, pad_in_dim(block.seen(of_.value), 1, 3, 0, 1));
      sum = slice_in_dim(both, kLastAxis, 0, width);
      total = reshape(slice_in_dim(both, kLastAxis, width, width + 1), top.dims());
    } else {
      sum = mix(dropped(weights, block), block.seen(of_.value));
      total = reduce_sum(weights, {kLastAxis});
    }
    return {sum, total, top, blind};
  }

  // Rows of the query's gradient and terms of the key's and the value's, and then the bias's share.
  Shares gradients(const Block& block, const Upstream& upstream, bool of_bias) const {
    const Value logits = scores(block, block.rows(query_));
    Value weights = exp(logits - per_row(block.rows(grouped(upstream.normalizers)), logits));
    const Value rows = block.rows(grouped(upstream.grad));
    const Value for_weights = dropped(against(rows, block.seen(of_.value)), block);
    Value expected = block.rows(grouped(upstream.expected));
    const DType dtype = of_.query.dtype();
    if (hlo::product(of_.score_dims()) > kMostHeldScores) {
      // They go through memory to two products, whose operands are rounded like this anyway.
      if (target_.has_matrix_unit && dtype == DType::BF16) weights = widen(convert(weights, dtype));
    } else if (dtype != widened(dtype)) {
      // A rounded output leaves few digits of the difference below, where one weight is near 1.
      expected = reduce_sum(weights * for_weights, {kLastAxis});
      if (upstream.of_normalizers)
        expected = expected - block.rows(grouped(upstream.of_normalizers));
    }
    const Value for_logits = weights * (for_weights - per_row(expected, logits));
    Value for_products = for_logits * of_.scale;
    // Where a key is not seen, the slope may be anything.
    if (of_.slopes)
      for_products = select(eq(weights, 0), 0, for_products * grouped(block_of(of_.slopes, block)));
    Shares shares{
        {mix(for_products, block.seen(of_.key))},
        {collect(for_products, block.rows(query_)), collect(dropped(weights, block), rows)}};
    if (of_bias) add_bias_share(shares, ungrouped(for_logits), block);
    return shares;
  }

 private:
  // At least one, so that no array is empty.
  Stretch keys_for(int64_t start, int64_t end) const {
    const auto& [before, after] = of_.mask.band;
    const int64_t all = of_.key.size(kKeyAxis);
    const int64_t first = before ? std::clamp(start - *before, 0L, all - 1) : 0;
    return {first, (after ? std::clamp(end + *after, first + 1, all) : all) - first};
  }

  static Shares joined(const std::vector<Shares>& parts) {
    Shares whole = parts[0];
    for (size_t i = 0; i < whole.rows.size(); ++i) {
      Values rows;
      for (const Shares& part : parts) rows.push_back(part.rows[i]);
      whole.rows[i] = ungrouped(concatenate(rows, kQueryAxis));
    }
    for (size_t i = 0; i < whole.sums.size(); ++i) {
      for (size_t k = 1; k < parts.size(); ++k) whole.sums[i] = whole.sums[i] + parts[k].sums[i];
    }
    return whole;
  }

  // A bias with a row for each query gets rows. Any other gets a sum, as [batch, head, key, 1].
  void add_bias_share(Shares& shares, Value for_logits, const Block& block) const {
    const Dims& bias = of_.mask.rest.dims();
    Dims summed;
    for (int64_t axis = 0; axis < (bias[2] == 1 ? 3 : 4); ++axis) {
      if (bias[axis] == 1) summed.push_back(axis);
    }
    const Value share = reduce_sum(for_logits, summed);
    if (bias[2] == 1) {
      shares.sums.push_back(reshape(share, {bias[0], bias[1], block.keys.size, 1}));
      return;
    }
    // Its band is at most causal, so the keys are the first.
    const int64_t keys = std::min(bias[3], block.keys.size);
    shares.rows.push_back(
        pad_in_dim(reshape(share, {bias[0], bias[1], 1, block.queries.size, keys}), 0, kLastAxis, 0,
                   bias[3] - keys));
  }

  // [..., query, feature] by [..., key, feature] gives [..., query, key].
  Value against(Value queries, Value keys) const {
    // For a lone query the CPU compiler would transpose all the keys, unless they come first.
    if (target_.uses_eigen && count(queries, {2, kQueryAxis}) == 1) {
      return move_axis(product(keys, queries, {3}, {4}), 2, kLastAxis);
    }
    return product(queries, keys, {4}, {3});
  }
  // [..., query, key] by [..., key, feature] gives [..., query, feature].
  Value mix(Value weights, Value keys) const { return product(weights, keys, {4}, {2}); }
  // [..., query, key] by [..., query, feature] gives [..., key, feature].
  Value collect(Value weights, Value queries) const {
    return product(weights, queries, {2, 3}, {2, 3});
  }

  Value product(Value a, Value b, const Dims& a_axes, const Dims& b_axes) const {
    const DType dtype = of_.query.dtype();
    const auto operand = [&](Value x) {
      return target_.uses_eigen ? widen(convert(x, dtype)) : convert(x, dtype);
    };
    return tensordot(operand(a), operand(b), {a_axes, b_axes, {0, 1}, {0, 1}}, of_.precision,
                     widened(dtype));
  }

  const Target& target_;
  const Attention& of_;
  Value query_;
};

}  // namespace

Attended attend_in_blocks(const Target& target, const Attention& attention) {
  const Blocks blocks(target, attention);
  const auto work = [&](const Block& block) {
    return Shares{blocks.weigh(block).normalized(attention.query.dtype()), {}};
  };
  const Values rows = blocks.over_blocks(work).rows;
  return {rows[0], rows[1], rows[2]};
}

Attended attend_block_by_block(const Target& target, const Attention& attention, Value trips,
                               const std::function<Attention(Value trip)>& block) {
  Builder& builder = trips.builder();
  const Type rows{widened(attention.query.dtype()), take(attention.query.dims(), {0, 1, 2})};
  const Type sums{rows.dtype, concat(rows.dims, {attention.value.size(3)})};
  const auto step = [&](Value trip, const Values& state) {
    const Attention part = block(trip);
    const Weighted more = Blocks(target, part).weigh({{0, rows.dims[2]}, {0, part.key.size(2)}});
    const Value top = maximum(state[2], ungrouped(more.top));
    const Value shift = select(eq(top, -kInfinity), 0, top);
    const Value kept = exp(state[2] - shift), added = exp(ungrouped(more.top) - shift);
    return Values{state[0] * unreduce(kept, state[0], {3}) +
                      ungrouped(more.sum) * unreduce(added, state[0], {3}),
                  state[1] * kept + ungrouped(more.total) * added, top};
  };
  const Values all = for_loop(
      trips, {full(builder, sums, 0), full(builder, rows, 0), full(builder, rows, -kInfinity)},
      step);
  const Values results =
      Weighted{all[0], all[1], all[2], eq(all[2], -kInfinity)}.normalized(attention.query.dtype());
  return {results[0], results[1], results[2]};
}

Value dropout_factors(const Target& target, const Attention& attention) {
  const Blocks blocks(target, attention);
  const Type type{widened(attention.query.dtype()), attention.score_dims()};
  const Value ones = blocks.grouped(full(attention.query.builder(), type, 1));
  return ungrouped(blocks.dropped(ones, {{0, type.dims[2]}, {0, type.dims[3]}}));
}

// XLA would merge the scores that are made of these with the forward pass's, and keep every
// layer's until its backward pass.
Values for_new_scores(const Dims& score_dims, Values sources, Value of_backward_pass) {
  if (product(score_dims) <= kMostHeldScores) return sources;
  sources.push_back(of_backward_pass);
  sources = optimization_barrier(sources);
  sources.pop_back();
  return sources;
}

Values gradients_in_blocks(const Target& target, Attention attention, const Upstream& upstream,
                           bool of_bias) {
  Values sources{attention.key};
  if (attention.dropout > 0) sources.push_back(attention.random.low);
  sources = for_new_scores(attention.score_dims(), sources, upstream.expected);
  attention.key = sources[0];
  if (attention.dropout > 0) attention.random.low = sources[1];
  const Blocks blocks(target, attention);
  const Shares all = blocks.over_blocks(
      [&](const Block& block) { return blocks.gradients(block, upstream, of_bias); });
  const DType dtype = attention.query.dtype();
  Values gradients{convert(all.rows[0], dtype), convert(all.sums[0], dtype),
                   convert(all.sums[1], dtype)};
  if (!of_bias) return gradients;
  const Value bias = attention.mask.rest;
  Value share = bias.size(2) == 1 ? all.sums[2] : all.rows[1];
  if (share.numel() != bias.numel()) share = reduce_sum(share, {kKeyAxis});
  gradients.push_back(reshape(convert(share, bias.dtype()), bias.dims()));
  return gradients;
}

}  // namespace torch_tpu::ops
