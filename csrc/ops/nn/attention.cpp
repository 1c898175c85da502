// Scaled dot-product attention and its gradient, with masks, dropout and grouped queries.
#include <algorithm>
#include <cmath>

#include "ops/linalg/matmul.h"
#include "ops/random/draws.h"

namespace torch_tpu::ops {
namespace {

// Queries and scores are [batch, key head, query head within it, query, ...]; keys and values are
// [batch, key head, key, feature].
constexpr int64_t kQueryAxis = 3;
constexpr int64_t kKeyAxis = 2;
constexpr int64_t kLastAxis = 4;

// Some queries, and how many keys they see.
struct Block {
  Term start;  // a Value inside a loop
  int64_t size, keys;

  Value rows(Value x) const {
    if (start.integer) return slice_in_dim(x, kQueryAxis, *start.integer, *start.integer + size);
    return dynamic_slice_in_dim(x, kQueryAxis, start.value, size);
  }
  Value seen(Value x) const { return slice_in_dim(x, kKeyAxis, 0, keys); }
};

// What a block gives: tensors with a row for each of its queries, and terms of sums over all
// blocks.
struct Shares {
  Values rows, sums;
};

using BlockWork = std::function<Shares(const Block&)>;

// `trips` blocks like `first` in a loop, which holds the scores of one block at a time.
Shares in_a_loop(Builder& builder, const Block& first, int64_t trips, const BlockWork& work) {
  const Shares sample = work(first);  // only for its types
  Values state{constant(builder, DType::I32, 0)};
  for (Value rows : sample.rows) {
    Type all = rows.type();
    all.dims[kQueryAxis] *= trips;
    state.push_back(full(builder, all, 0));
  }
  for (Value sum : sample.sums) state.push_back(full_like(sum, 0));
  state = while_loop(
      state, [&](const Values& s) { return s[0] < trips; },
      [&](const Values& s) {
        const Value offset = s[0] * first.size;
        const Shares shares = work({offset + first.start, first.size, first.keys});
        Values next{s[0] + 1};
        for (Value rows : shares.rows) {
          next.push_back(dynamic_update_slice_in_dim(s[next.size()], rows, kQueryAxis, offset));
        }
        for (Value sum : shares.sums) next.push_back(s[next.size()] + sum);
        return next;
      });
  const auto sums = state.end() - std::ssize(sample.sums);
  return {{state.begin() + 1, sums}, {sums, state.end()}};
}

Value per_row(Value rows, Value x) { return unreduce(rows, x, {kLastAxis}); }

class Attention {
 public:
  Attention(const Target& target, Precision precision, Value query, Value key,
            std::optional<Value> bias, bool causal, std::optional<double> scale, double dropout,
            const Random& random)
      : has_matrix_unit_(target.has_matrix_unit),
        uses_eigen_(target.uses_eigen),
        precision_(precision_for(query.dtype(), precision)),
        dtype_(query.dtype()),
        heads_(key.size(1)),
        query_(grouped(query)),
        key_(key),
        causal_(causal),
        scale_(scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))))),
        dropout_(dropout),
        random_(random) {
    accept_floats(dtype_);
    require(dropout >= 0 && dropout <= 1, "dropout probability has to be between 0 and 1");
    if (bias) {
      const Dims dims{query.size(0), query.size(1), query.size(2), key.size(2)};
      bias_ = grouped(broadcast_to(convert(*bias, widened(dtype_)), dims));
    }
  }

  Value grouped(Value x) const {
    return reshape(
        x, concat({x.size(0), heads_, x.size(1) / heads_}, take(x.dims(), range(2, x.rank()))));
  }

  static Value ungrouped(Value x) {
    return reshape(x,
                   concat({x.size(0), x.size(1) * x.size(2)}, take(x.dims(), range(3, x.rank()))));
  }

  // Causal attention goes in a few runs of queries, which skips most of the keys that are masked.
  // A run with too many scores to hold is itself a loop over blocks.
  Shares over_blocks(const BlockWork& work) const {
    constexpr int64_t kBlock = 256;
    constexpr int64_t kMostRuns = 4;
    constexpr int64_t kMostScores = 2048 * 2048;  // for each head
    const int64_t queries = query_.size(kQueryAxis);
    const int64_t all_keys = key_.size(kKeyAxis);
    const int64_t run = causal_ ? (queries - 1) / (kMostRuns * kBlock) * kBlock + kBlock : queries;
    std::vector<Shares> parts;
    for (int64_t start = 0; start < queries;) {
      const int64_t end = std::min(start + run, queries);
      const int64_t keys = causal_ ? std::min(end, all_keys) : all_keys;
      const int64_t trips = (end - start) / kBlock;
      if (queries * all_keys > kMostScores && trips > 1) {
        parts.push_back(in_a_loop(key_.builder(), {start, kBlock, keys}, trips, work));
        start += trips * kBlock;
      }
      if (start < end) parts.push_back(work({start, end - start, keys}));
      start = end;
    }

    Shares whole = parts[0];
    for (size_t i = 0; i < whole.rows.size(); ++i) {
      Values rows;
      for (const Shares& part : parts) rows.push_back(part.rows[i]);
      whole.rows[i] = ungrouped(concatenate(rows, kQueryAxis));
    }
    for (size_t i = 0; i < whole.sums.size(); ++i) {
      Value total;
      for (const Shares& part : parts) {
        const Value term =
            pad_in_dim(part.sums[i], 0, kKeyAxis, 0, all_keys - part.sums[i].size(kKeyAxis));
        total = total ? total + term : term;
      }
      whole.sums[i] = total;
    }
    return whole;
  }

  Value scores(const Block& block, Value queries) const {
    Value scores = against(queries, block.seen(key_)) * scale_;
    if (bias_) scores = scores + slice_in_dim(block.rows(bias_), kLastAxis, 0, block.keys);
    if (!causal_) return scores;
    const Value visible =
        iota_like(scores, kLastAxis) <= iota_like(scores, kQueryAxis) + block.start;
    return select(visible, scores, lowest(scores.dtype()));
  }

  Value dropped(Value weights, const Block& block) const {
    if (dropout_ == 0) return weights;
    const Value start = convert(constant(weights.builder(), DType::I32, block.start), DType::U32);
    const Value kept = uniform({random_.low, random_.high + start}, weights.type()) >= dropout_;
    return select(kept, weights * (dropout_ < 1 ? 1 / (1 - dropout_) : 0), 0);
  }

  // Gives the block's outputs and the logarithms of its softmax's denominators.
  Values attend(const Block& block, Value values) const {
    constexpr int64_t kMostHeldScores = 1 << 24;  // what fits the chip's fast memory
    Value queries = block.rows(query_);
    const bool in_one_product = has_matrix_unit_ && dropout_ == 0;
    const bool one_pass = in_one_product && precision_ == Precision::Default;
    // The TPU compiler gives a lone row, as in decoding, to the vector unit, which is slower than
    // the memory. A whole tile goes to the matrix unit.
    if (one_pass && count(queries, {2, kQueryAxis}) == 1)
      queries = pad_in_dim(queries, 0, kQueryAxis, 0, 7);
    Value logits = scores(block, queries);
    Value top = reduce_max(logits, {kLastAxis});
    if (one_pass && logits.numel() > kMostHeldScores) {
      // Computed again, the scores fuse into the product with the values and are never written out.
      const Values again = optimization_barrier({queries, top});
      logits = scores(block, again[0]);
      top = again[1];
    }
    // A query that sees no key gives zeros.
    const Value blind = eq(top, lowest(top.dtype()));
    const Value shift = select(blind, 0, top);
    const Value weights = exp(logits - per_row(shift, logits));
    Value sum;
    Value total;
    if (in_one_product) {
      // A column of ones beside the values sums the weights, with no pass of its own.
      const int64_t width = values.size(-1);
      const Value both = mix(weights, pad_in_dim(block.seen(values), 1, 3, 0, 1));
      sum = slice_in_dim(both, kLastAxis, 0, width);
      total = reshape(slice_in_dim(both, kLastAxis, width, width + 1), top.dims());
    } else {
      sum = mix(dropped(weights, block), block.seen(values));
      total = reduce_sum(weights, {kLastAxis});
    }
    total = select(blind, 1, total);
    const Block own{0, block.size};
    return {own.rows(convert(sum / per_row(total, sum), dtype_)), own.rows(shift + log(total))};
  }

  // [..., query, feature] by [..., key, feature] gives [..., query, key].
  Value against(Value queries, Value keys) const {
    // For a lone query the CPU compiler would transpose all the keys, unless they come first.
    if (uses_eigen_ && count(queries, {2, kQueryAxis}) == 1) {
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

  Value query() const { return query_; }
  double scale() const { return scale_; }

 private:
  Value product(Value a, Value b, const Dims& a_axes, const Dims& b_axes) const {
    const auto operand = [&](Value x) {
      return uses_eigen_ ? widen(convert(x, dtype_)) : convert(x, dtype_);
    };
    return tensordot(operand(a), operand(b), {a_axes, b_axes, {0, 1}, {0, 1}}, precision_,
                     widened(dtype_));
  }

  bool has_matrix_unit_, uses_eigen_;
  Precision precision_;
  DType dtype_;
  int64_t heads_;
  Value query_, key_, bias_;
  bool causal_;
  double scale_, dropout_;
  Random random_;
};

Values attend(Op& op, Precision precision, Random random, Value query, Value key, Value value,
              std::optional<Value> bias, double dropout, bool causal, bool /*debug*/,
              std::optional<double> scale) {
  const Attention attention(op.target(), precision, query, key, bias, causal, scale, dropout,
                            random);
  const Shares all = attention.over_blocks(
      [&](const Block& block) { return Shares{attention.attend(block, value), {}}; });
  const auto word = [](Value x) { return bitcast_convert(x, DType::I32); };
  // The places of the Philox seed and offset carry the key to the backward op.
  Values results(9);
  results[0] = all.rows[0];
  results[1] = all.rows[1];
  if (dropout > 0) {
    results[6] = word(random.low);
    results[7] = word(random.high);
  }
  return results;
}
LOWER("_scaled_dot_product_fused_attention_overrideable", attend, Strides::LikeFirst);

using Unused = const std::optional<Type>&;

Values attend_backward(Op& op, Precision precision, Value grad_output, Value query, Value key,
                       Value value, std::optional<Value> bias, const Dims& /*wanted*/, Value output,
                       Value normalizers, Unused, Unused, int64_t /*max_q*/, int64_t /*max_k*/,
                       double dropout, bool causal, std::optional<Value> low,
                       std::optional<Value> high, std::optional<double> scale) {
  const auto word = [](std::optional<Value> x) {
    return x ? bitcast_convert(*x, DType::U32) : Value{};
  };
  const Attention attention(op.target(), precision, query, key, bias, causal, scale, dropout,
                            {word(low), word(high)});
  const Value grad = attention.grouped(grad_output);
  const Value expected = reduce_sum(widen(grad) * widen(attention.grouped(output)), {kLastAxis});
  const Shares all = attention.over_blocks([&](const Block& block) -> Shares {
    const Value scores = attention.scores(block, block.rows(attention.query()));
    const Value weights = exp(scores - per_row(block.rows(attention.grouped(normalizers)), scores));
    const Value rows = block.rows(grad);
    const Value for_weights = attention.dropped(attention.against(rows, block.seen(value)), block);
    const Value for_scores =
        weights * (for_weights - per_row(block.rows(expected), scores)) * attention.scale();
    return {{attention.mix(for_scores, block.seen(key))},
            {attention.collect(for_scores, block.rows(attention.query())),
             attention.collect(attention.dropped(weights, block), rows)}};
  });
  return {convert(all.rows[0], query.dtype()),
          convert(all.sums[0], key.dtype()),
          convert(all.sums[1], value.dtype()),
          {}};
}
LOWER("_scaled_dot_product_fused_attention_overrideable_backward", attend_backward,
      Strides::LikeFirst);

}  // namespace
}  // namespace torch_tpu::ops
