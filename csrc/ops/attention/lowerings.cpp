// The ops beneath scaled_dot_product_attention, flex_attention and varlen_attn.
#include <cmath>

#include "ops/attention/attention.h"
#include "ops/linalg/matmul.h"

namespace torch_tpu::ops {
namespace {

Attention attention_of(Op& op, Precision precision, Value query, Value key, Value value,
                       std::optional<Value> mask, std::optional<double> scale) {
  accept_floats(query.dtype());
  require(query.rank() == 4 && key.rank() == 4 && value.rank() == 4 && query.numel() > 0 &&
              key.numel() > 0 && query.size(0) == key.size(0) && query.size(1) % key.size(1) == 0 &&
              query.size(3) == key.size(3) &&
              take(key.dims(), {0, 1, 2}) == take(value.dims(), {0, 1, 2}),
          "queries ", query.dims(), ", keys ", key.dims(), " and values ", value.dims(),
          " do not fit together");
  require(key.dtype() == query.dtype() && value.dtype() == query.dtype(),
          "expected queries, keys and values of one dtype");
  Attention attention{.precision = precision_for(query.dtype(), precision),
                      .query = query,
                      .key = key,
                      .value = value,
                      .scale = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))))};
  if (mask) attention.mask = Mask::of(op.translation(), *mask, attention.score_dims());
  return attention;
}

using Way = std::function<Values(const Attention&)>;

// Where the kernel takes only the likely mask, the program chooses as it runs.
Values by_the_best(Op& op, const Attention& attention, std::string_view pass, std::string obstacle,
                   const Way& by_splash, const Way& in_blocks) {
  Attention likely = attention;
  if (attention.mask.likely) likely.mask = *attention.mask.likely;
  if (obstacle.empty()) obstacle = splash_obstacle(likely);
  const std::string what = str(pass, " of ", attention.query.dtype(), attention.query.dims(),
                               " over ", attention.key.size(2), " keys");
  if (!op.translation().takes_kernel({what, std::string(kSplash), std::move(obstacle)}))
    return in_blocks(attention);
  if (!attention.mask.likely) return by_splash(attention);
  return conditional(
      attention.mask.likely_holds, [&] { return by_splash(likely); },
      [&] { return in_blocks(attention); });
}

// The output, the normalizers, and the maxima or nothing.
Values attend(Op& op, const Attention& attention, bool with_maxima = false) {
  const auto listed = [&](const Attended& attended) {
    Values values{attended.output, attended.normalizers};
    if (with_maxima) values.push_back(attended.maxima);
    return values;
  };
  Values results = by_the_best(
      op, attention, "attention", with_maxima ? "it gives no largest scores" : "",
      [&](const Attention& each) { return listed(attend_by_splash(each)); },
      [&](const Attention& each) {
        const auto way = is_decoding(op.target(), each) ? attend_to_live_keys : attend_in_blocks;
        return listed(way(op.target(), each));
      });
  results.resize(3);
  return results;
}

Values attention_gradients(Op& op, const Attention& attention, const Upstream& upstream) {
  return by_the_best(
      op, attention, "the gradient of attention", "",
      [&](const Attention& each) { return gradients_by_splash(each, upstream); },
      [&](const Attention& each) { return gradients_in_blocks(op.target(), each, upstream); });
}

void add_options(Attention& attention, bool causal, double dropout, const Random& random) {
  require(dropout >= 0 && dropout <= 1, "dropout probability has to be between 0 and 1");
  attention.dropout = dropout;
  attention.random = random;
  std::optional<int64_t>& after = attention.mask.band.after;
  if (causal) after = std::min<int64_t>(after.value_or(0), 0);
}

Values scaled_dot_product(Op& op, Precision precision, Random random, Value query, Value key,
                          Value value, std::optional<Value> bias, double dropout, bool causal,
                          bool /*debug*/, std::optional<double> scale) {
  Attention attention = attention_of(op, precision, query, key, value, bias, scale);
  add_options(attention, causal, dropout, random);
  // The places of the Philox seed and offset carry the key to the backward op.
  Values results = attend(op, attention);
  results.resize(9);
  if (dropout > 0) {
    results[6] = bitcast_convert(random.low, DType::I32);
    results[7] = bitcast_convert(random.high, DType::I32);
  }
  return results;
}
LOWER("_scaled_dot_product_fused_attention_overrideable", scaled_dot_product, Strides::LikeFirst);

Random carried_key(std::optional<Value> low, std::optional<Value> high) {
  if (!low || !high) return {};
  return {bitcast_convert(*low, DType::U32), bitcast_convert(*high, DType::U32)};
}

using Unused = const std::optional<Type>&;

Values scaled_dot_product_backward(Op& op, Precision precision, Value grad, Value query, Value key,
                                   Value value, std::optional<Value> bias, const Dims& wanted,
                                   Value output, Value normalizers, Unused, Unused,
                                   int64_t /*max_q*/, int64_t /*max_k*/, double dropout,
                                   bool causal, std::optional<Value> low, std::optional<Value> high,
                                   std::optional<double> scale) {
  const bool of_bias = bias && wanted.size() > 3 && wanted[3] != 0;
  Attention attention =
      attention_of(op, precision, query, key, value, of_bias ? std::nullopt : bias, scale);
  add_options(attention, causal, dropout, carried_key(low, high));
  const Upstream upstream = upstream_of(grad, output, normalizers);
  if (!of_bias) {
    Values gradients = attention_gradients(op, attention, upstream);
    gradients.emplace_back();
    return gradients;
  }
  attention.mask.rest = reshape(*bias, concat(Dims(4 - bias->rank(), 1), bias->dims()));
  Values gradients = gradients_in_blocks(op.target(), attention, upstream, true);
  gradients[3] = reshape(gradients[3], bias->dims());
  return gradients;
}
LOWER("_scaled_dot_product_fused_attention_overrideable_backward", scaled_dot_product_backward,
      Strides::Gradients);

LOWER("torch_tpu::attention_dropout",
      [](Op& op, Value query, Value key, double dropout, Value low, Value high) {
        Attention attention = attention_of(op, Precision::Default, query, key, key, {}, {});
        add_options(attention, false, dropout, carried_key(low, high));
        return dropout_factors(op.target(), attention);
      });

// What a score_mod is applied to. The ops below compute it again for each block. A backward pass
// also gives its `grad`.
LOWER("torch_tpu::attention_scores", [](Op& op, Precision precision, Value query, Value key,
                                        double scale, std::optional<Value> grad) {
  const Attention attention = attention_of(op, precision, query, key, key, {}, scale);
  if (grad) key = for_new_scores(attention.score_dims(), {key}, *grad)[0];
  const auto operand = [&](Value x) { return op.target().uses_eigen ? widen(x) : x; };
  const Value grouped = reshape(query, {query.size(0), key.size(1), query.size(1) / key.size(1),
                                        query.size(2), query.size(3)});
  const Value products = dot_general(operand(grouped), operand(key), {{4}, {3}, {0, 1}, {0, 1}},
                                     attention.precision, widened(query.dtype()));
  return reshape(products * scale, attention.score_dims());
});

Value as_scores(const Attention& attention, std::optional<Value> x) {
  if (!x) return {};
  return broadcast_to(convert(*x, widened(attention.query.dtype())), attention.score_dims());
}

Values modified_attention(Op& op, Precision precision, Value query, Value key, Value value,
                          std::optional<Value> mask, std::optional<double> scale,
                          std::optional<Value> scores, double cap, bool with_maxima) {
  Attention attention = attention_of(op, precision, query, key, value, mask, scale);
  attention.scores = as_scores(attention, scores);
  attention.cap = cap;
  return attend(op, attention, with_maxima);
}
LOWER("torch_tpu::attention", modified_attention, Strides::LikeFirst);

Values modified_attention_backward(Op& op, Precision precision, Value grad, Value query, Value key,
                                   Value value, std::optional<Value> mask,
                                   std::optional<double> scale, std::optional<Value> scores,
                                   double cap, std::optional<Value> slopes, Value output,
                                   Value normalizers, std::optional<Value> grad_normalizers) {
  Attention attention = attention_of(op, precision, query, key, value, mask, scale);
  attention.scores = as_scores(attention, scores);
  attention.slopes = as_scores(attention, slopes);
  attention.cap = cap;
  Upstream upstream = upstream_of(grad, output, normalizers);
  if (grad_normalizers) {
    upstream.of_normalizers = convert(*grad_normalizers, upstream.expected.dtype());
    upstream.expected = upstream.expected - upstream.of_normalizers;
  }
  return attention_gradients(op, attention, upstream);
}
LOWER("torch_tpu::attention_backward", modified_attention_backward, Strides::Gradients);

}  // namespace

Upstream upstream_of(Value grad, Value output, Value normalizers) {
  const Value wide = convert(normalizers, widened(grad.dtype()));
  return {grad, select(eq(wide, lowest(wide.dtype())), 0, wide),
          reduce_sum(widen(grad) * widen(output), {3})};
}

}  // namespace torch_tpu::ops
