// Attention by JAX's splash kernel. torch_tpu_kernels/splash.py is the other side of these calls.
#include "base/policy.h"
#include "ops/attention/attention.h"
#include "ops/kernels.h"

namespace torch_tpu::ops {
namespace {

// The widths that the kernel is known to have run with are the multiples of the first.
constexpr int64_t kWidthStep = 64, kMostWidth = 256;

class SplashCall {
 public:
  explicit SplashCall(const Attention& attention) : attention_(attention) {
    const Value query = attention.query;
    add_rows(convert(widen(query) * attention.scale, query.dtype()));
    add_rows(attention.key);
    add_rows(attention.value);
    // They go even if they are all alike, since padding then makes them differ.
    const auto add_ids = [&](Value ids, Value x) {
      const Type type{DType::I32, {x.size(0), x.size(2)}};
      operands_.push_back({ids ? ids : full(x.builder(), type, 1), {0, 1}});
    };
    add_ids(attention.mask.query_ids, query);
    add_ids(attention.mask.key_ids, attention.key);
  }

  /// [batch, head, position], or that with features.
  void add_rows(Value x) {
    if (x.rank() == 4) x = pad_in_dim(x, 0, 3, 0, widened_dims(x.dims())[3] - x.size(3));
    operands_.push_back({x, {0, 2}});
  }

  Values run(std::string_view function, const std::vector<Type>& types) const {
    const auto side = [](std::optional<int64_t> reach) { return reach ? str(*reach) : "null"; };
    const Mask& mask = attention_.mask;
    const std::string settings = str(
        R"("function": ")", function, R"(", "before": )", side(mask.band.before), R"(, "after": )",
        side(mask.band.after), R"(, "has_ids": )", mask.query_ids ? "true" : "false",
        R"(, "cap": )", attention_.cap, ", ", kernel_precision(attention_.precision));
    std::vector<KernelArray> wide;
    for (const Type& type : types) wide.push_back({{type.dtype, widened_dims(type.dims)}, {0, 2}});
    Values results = call_kernel(kSplash, settings, operands_, wide);
    for (size_t i = 0; i < results.size(); ++i) {
      if (types[i].rank() == 4) results[i] = slice_in_dim(results[i], 3, 0, types[i].dims[3]);
    }
    return results;
  }

 private:
  static Dims widened_dims(Dims dims) {
    if (dims.size() == 4) dims[3] = (dims[3] + kWidthStep - 1) / kWidthStep * kWidthStep;
    return dims;
  }

  const Attention& attention_;
  std::vector<KernelOperand> operands_;
};

// Grouped queries and padded keys, causal and then in a window: these reach all three kernels.
Value try_splash(Op& op) {
  constexpr int64_t kTokens = 1024, kWidth = 128, kWindow = 200, kPadding = 3;
  Builder& builder = op.builder();
  const auto input = [&](int64_t heads, int seed) {
    return trial_input(builder, {1, heads, kTokens, kWidth}, seed);
  };
  const Value places = iota(builder, {DType::I32, {1, kTokens}}, 1);
  Attention attention{.precision = Precision::Default,
                      .query = input(2, 1),
                      .key = input(1, 2),
                      .value = input(1, 3),
                      .scale = 0.25,
                      .mask = {.query_ids = full_like(places, 1),
                               .key_ids = convert(places >= kPadding, DType::I32)}};
  Value agrees = constant(builder, DType::Bool, true);
  for (const Band& band : {Band{.after = 0}, Band{kWindow, 0}}) {
    attention.mask.band = band;
    const auto results = [&](const Attended& forward, const auto& backward) {
      Values all = backward(upstream_of(input(2, 4), forward.output, forward.normalizers));
      all.push_back(forward.output);
      return all;
    };
    const Values actual = results(attend_by_splash(attention), [&](const Upstream& upstream) {
      return gradients_by_splash(attention, upstream);
    });
    const Values expected =
        results(attend_in_blocks(op.target(), attention), [&](const Upstream& upstream) {
          return gradients_in_blocks(op.target(), attention, upstream);
        });
    agrees = agrees & all_close(actual, expected);
  }
  return agrees;
}
TORCH_TPU_AT_LOAD = kernel_trials().emplace(kSplash, try_splash).second;

}  // namespace

std::string splash_obstacle(const Attention& attention) {
  const Value query = attention.query;
  if (std::min(query.size(2), attention.key.size(2)) < policy::kFewestKernelTokens)
    return str("it is no faster below ", policy::kFewestKernelTokens, " queries or keys");
  if (attention.dropout > 0) return "it has no dropout";
  if (attention.scores && attention.cap == 0) return "its only score_mod is a soft cap";
  if (attention.mask.rest)
    return "it takes no bias, and only masks of padding, segments and windows that the step builds";
  if (std::max(query.size(3), attention.value.size(3)) > kMostWidth)
    return str("it takes heads of at most ", kMostWidth, " features");
  return kernel_dtype_obstacle(query.dtype());
}

Attended attend_by_splash(const Attention& attention) {
  const Dims rows = take(attention.query.dims(), {0, 1, 2});
  const Type output{attention.query.dtype(), concat(rows, {attention.value.size(3)})};
  const Values results = SplashCall(attention).run("attention", {output, {DType::F32, rows}});
  return {results[0], results[1]};
}

Values gradients_by_splash(const Attention& attention, const Upstream& upstream) {
  SplashCall call(attention);
  for (Value x : {upstream.grad, upstream.normalizers, upstream.expected}) call.add_rows(x);
  Values gradients = call.run(
      "attention_backward", {attention.query.type(), attention.key.type(), attention.value.type()});
  gradients[0] = convert(widen(gradients[0]) * attention.scale, attention.query.dtype());
  return gradients;
}

}  // namespace torch_tpu::ops
