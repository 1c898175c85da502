// Losses and their gradients.
#include "ops/nn/loss.h"

namespace torch_tpu::ops {
namespace {

Value difference(Value x, Value target, DType dtype) {
  accept_floats(dtype);
  return convert(x, widened(dtype)) - convert(target, widened(dtype));
}

// The gradient of `reduced`, times each element's `slope`, in the type of the input `x`.
Value through_reduction(Value grad, Value slope, Value x, int64_t reduction) {
  const Value each = slope * convert(grad, slope.dtype());
  return convert(reduction == kMean ? each / x.numel() : each, x.dtype());
}

LOWER("mse_loss", [](Op& op, Value x, Value target, int64_t reduction) {
  const Value error = difference(x, target, op.result().dtype);
  return reduced(error * error, reduction);
});

LOWER("mse_loss_backward", [](Value grad, Value x, Value target, int64_t reduction) {
  const Value error = difference(x, target, x.dtype());
  return through_reduction(grad, 2 * error, x, reduction);
});

// Quadratic below `knee` and linear above, with a slope of 1 there.
Value smoothed(Value error, double knee) {
  require(knee >= 0, "the loss does not support negative values for beta");
  return select(abs(error) < knee, 0.5 * error * error / knee, abs(error) - 0.5 * knee);
}

LOWER("smooth_l1_loss", [](Op& op, Value x, Value target, int64_t reduction, double beta) {
  return reduced(smoothed(difference(x, target, op.result().dtype), beta), reduction);
});
LOWER("smooth_l1_loss_backward",
      [](Value grad, Value x, Value target, int64_t reduction, double beta) {
        const Value error = difference(x, target, x.dtype());
        return through_reduction(grad, beta == 0 ? sign(error) : clamp(-1, error / beta, 1), x,
                                 reduction);
      });

LOWER("huber_loss", [](Value x, Value target, int64_t reduction, double delta) {
  accept_only(delta > 0 && x.dtype() == target.dtype(), "expected one dtype and a positive delta");
  return convert(reduced(delta * smoothed(difference(x, target, x.dtype()), delta), reduction),
                 x.dtype());
});
LOWER("huber_loss_backward",
      [](Value grad, Value x, Value target, int64_t reduction, double delta) {
        return through_reduction(grad, clamp(-delta, difference(x, target, x.dtype()), delta), x,
                                 reduction);
      });

Value weighted(Value x, const std::optional<Value>& weight) {
  return weight ? x * broadcast_to(convert(*weight, x.dtype()), x.dims()) : x;
}

LOWER(
    "binary_cross_entropy",
    [](Op& op, Value x, Value target, std::optional<Value> weight, int64_t reduction) {
      require(real_float(x).type() == target.type(), "the input and the target differ in type");
      const Value p = widen(x);
      const Value y = widen(target);
      op.check((p >= 0) & (p <= 1), Error::Kind::Runtime,
               "all elements of input should be between 0 and 1");
      op.check((y >= 0) & (y <= 1), Error::Kind::Runtime,
               "all elements of target should be between 0 and 1");
      const Value losses = (y - 1) * maximum(log1p(-p), -100) - y * maximum(log(p), -100);
      return convert(reduced(weighted(losses, weight), reduction), x.dtype());
    },
    Strides::LikeFirst);
LOWER("binary_cross_entropy_backward", [](Value grad, Value x, Value target,
                                          std::optional<Value> weight, int64_t reduction) {
  const Value p = widen(x);
  return through_reduction(
      grad, weighted((p - widen(target)) / maximum((1 - p) * p, 1e-12), weight), x, reduction);
});

// The labels of a likelihood loss, as a mask over the classes. Unlike a gather, the mask fuses
// with the log-softmax before it and with its gradient.
class Labels {
 public:
  Labels(Op& op, const Type& scores, Value target, std::optional<Value> weight, int64_t ignored)
      : axis_(scores.rank() == 1 ? 0 : 1) {
    accept_floats(scores.dtype);
    const int64_t classes = scores.dims.at(axis_);
    const Dims rest = other_axes(scores.rank(), {axis_});
    require(target.dtype() == DType::I64 || target.dtype() == DType::U8, "expected Long targets");
    target = convert(scores.rank() == 1 ? reshape(target, {}) : target, DType::I64);
    require(target.dims() == take(scores.dims, rest), "the input and target sizes do not match");
    counted_ = ne(target, ignored);
    const Value label =
        select(counted_, checked_index(op, select(counted_, target, 0), classes), -1);
    const Value labels = broadcast_in_dim(label, scores.dims, rest);
    chosen_ = eq(labels, iota_like(labels, axis_));
    weights_ = convert(counted_, widened(scores.dtype));
    if (weight) {
      require(weight->type() == Type{scores.dtype, {classes}}, "expected one weight a class");
      weights_ = pick(along(widen(*weight), labels, axis_));
    }
  }

  Value pick(Value scores) const {
    // Picking before the shifts of a log-softmax shares its pass over the logits.
    if (const Values parts = scores.builder().annotation(scores, shifted_along({axis_}));
        !parts.empty()) {
      return select(counted_, pick(parts[0]) - parts[1] - parts[2], 0);
    }
    return reduce_sum(select(chosen_, scores, 0), {axis_});
  }

  Value place(Value values) const {
    const Value placed = select(chosen_, unreduce(values, chosen_, {axis_}), 0);
    placed.builder().annotate(placed, sum_along({axis_}), {select(counted_, values, 0)});
    return placed;
  }

  Value weights() const { return weights_; }

 private:
  int64_t axis_;
  Value counted_, chosen_, weights_;
};

Values nll_loss(Op& op, Value x, Value target, std::optional<Value> weight, int64_t reduction,
                int64_t ignored) {
  const Labels labels(op, x.type(), target, weight, ignored);
  Value loss = 0 - labels.pick(widen(x)) * labels.weights();
  Value total = reduce_sum(labels.weights(), range(loss.rank()));
  if (reduction != kNone) loss = reduce_sum(loss, range(loss.rank()));
  if (reduction == kMean) loss = loss / total;
  if (reduction == kNone && x.rank() > 1) total = full_like(total, 0);
  return {convert(loss, x.dtype()), convert(total, x.dtype())};
}
LOWER("nll_loss_forward nll_loss2d_forward", nll_loss);

Value nll_loss_backward(Op& op, Value grad, const Type& scores, Value target,
                        std::optional<Value> weight, int64_t reduction, int64_t ignored,
                        Value total) {
  const Labels labels(op, scores, target, weight, ignored);
  const Value scale = reduction == kMean ? widen(grad) / widen(total) : widen(grad);
  return convert(labels.place(-scale * labels.weights()), scores.dtype);
}
LOWER("nll_loss_backward nll_loss2d_backward", nll_loss_backward);

}  // namespace
}  // namespace torch_tpu::ops
