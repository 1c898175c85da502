// One call of attention, and the two ways to compute it: in blocks, which is the reference, and by
// the splash kernel.
#pragma once

#include "ops/attention/mask.h"

namespace torch_tpu::ops {

struct Attention {
  /// [batch, head, query, key]
  Dims score_dims() const { return {query.size(0), query.size(1), query.size(2), key.size(2)}; }

  Precision precision;  // of its products
  /// [batch, head, position, feature]. Each head of the keys serves a group of the queries' heads.
  Value query, key, value;
  double scale;
  Mask mask;
  double dropout = 0;
  Random random;
  /// If it is given, `scores` takes the place of the scaled products, and `slopes` is its
  /// derivative by them. Both are computed a block at a time, from the instructions that make them.
  Value scores, slopes;
  /// If it is not 0, the scores are `cap * tanh(product / cap)`. Gradients need them given too.
  double cap = 0;
};

struct Attended {
  Value output;
  /// [batch, head, query]: the logarithms of the softmax's denominators, and the largest scores.
  /// For a query that sees no key they are minus infinity, and its output is zeros.
  Value normalizers, maxima;
};

/// What the gradients need of the forward pass, beside its operands.
struct Upstream {
  Value grad;
  Value normalizers;  // with 0 for minus infinity
  /// What each row's softmax takes off the gradient of its weights.
  Value expected;
  /// The normalizers' gradient, if they have one. `expected` is less by it.
  Value of_normalizers;
};

Attended attend_in_blocks(const Target& target, const Attention& attention);
/// Those of the query, the key and the value, and if it is wanted that of `mask.rest`.
Values gradients_in_blocks(const Target& target, Attention attention, const Upstream& upstream,
                           bool of_bias = false);
/// `sources` as a backward pass takes them, so that it computes large scores again.
Values for_new_scores(const Dims& score_dims, Values sources, Value of_backward_pass);

/// For keys that come in a loop. `block` gives the call for those of one trip, with a plain mask.
/// Of `attention` it takes only the query, and the values' width.
Attended attend_block_by_block(const Target& target, const Attention& attention, Value trips,
                               const std::function<Attention(Value trip)>& block);

/// Whether a few queries look into a cache that its mask may show to be partly empty.
bool is_decoding(const Target& target, const Attention& attention);
Attended attend_to_live_keys(const Target& target, const Attention& attention);

/// What dropout multiplies each weight by, as [batch, head, query, key].
Value dropout_factors(const Target& target, const Attention& attention);

inline constexpr std::string_view kSplash = "splash attention";
/// Why the kernel cannot or should not take it. Empty if nothing stands in the way.
std::string splash_obstacle(const Attention& attention);
/// It gives no maxima.
Attended attend_by_splash(const Attention& attention);
Values gradients_by_splash(const Attention& attention, const Upstream& upstream);

Upstream upstream_of(Value grad, Value output, Value normalizers);

}  // namespace torch_tpu::ops
