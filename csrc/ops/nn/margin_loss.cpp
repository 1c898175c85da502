// Hinge losses over several classes, and their gradients.
#include "ops/nn/loss.h"

namespace torch_tpu::ops {
namespace {

// The hinge of each class against the label's: [sample, class].
struct Margins {
  Margins(Op& op, Value input, Value target, int64_t order, double margin,
          const std::optional<Value>& weight) {
    require(input.rank() <= 2 && (order == 1 || order == 2) && target.dtype() == DType::I64 &&
                target.rank() <= 1,
            "bad arguments");
    const int64_t classes = at_least_1d(real_float(input)).size(-1);
    require(classes > 0 && (!weight || weight->type() == Type{input.dtype(), {classes}}),
            "expected one weight a class");
    const Value x = reshape(widen(input), {target.numel(), classes});
    op.check((target >= 0) & (target < classes), Error::Kind::Runtime, "target out of range");
    chosen = eq(along(convert(target, DType::I32), x, 0), iota_like(x, 1));
    const auto own = [&](Value values) {
      return unreduce(reduce_sum(select(chosen, values, 0), {1}), x, {1});
    };
    const Value hinge = margin - own(x) + x;
    const Value scale = (weight ? own(along(widen(*weight), x, 1)) : full_like(x, 1)) / classes;
    const Value counted = (hinge > 0) & ~chosen;
    losses = select(counted, scale * (order == 1 ? hinge : hinge * hinge), 0);
    slopes = select(counted, order == 1 ? scale : 2 * scale * hinge, 0);
  }

  Value chosen, losses, slopes;
};

LOWER("multi_margin_loss", [](Op& op, Value x, Value target, int64_t order, double margin,
                              std::optional<Value> weight, int64_t reduction) {
  const Value losses = reduce_sum(Margins(op, x, target, order, margin, weight).losses, {1});
  return convert(reduced(reshape(losses, target.dims()), reduction), x.dtype());
});

LOWER("multi_margin_loss_backward",
      [](Op& op, Value grad, Value x, Value target, int64_t order, double margin,
         std::optional<Value> weight, int64_t reduction) {
        const Margins margins(op, x, target, order, margin, weight);
        const Value slopes =
            select(margins.chosen, -unreduce(reduce_sum(margins.slopes, {1}), margins.slopes, {1}),
                   margins.slopes);
        const Value scale = widen(grad) / (reduction == kMean ? target.numel() : 1);
        return convert(reshape(slopes * reshape(scale, {scale.numel(), 1}), x.dims()), x.dtype());
      });

// The hinge of each class that is no label against each label: [sample, label, class].
struct LabelMargins {
  LabelMargins(Op& op, Value input, Value target) {
    require(input.rank() <= 2 && target.dtype() == DType::I64 &&
                at_least_1d(target).dims() == at_least_1d(input).dims(),
            "bad arguments");
    const int64_t classes = at_least_1d(real_float(input)).size(-1);
    require(classes > 0, "expected at least one class");
    op.check((target >= -1) & (target < classes), Error::Kind::Runtime, "target is out of range");
    const Value x = reshape(widen(input), {input.numel() / classes, classes});
    const Dims pairs = concat(x.dims(), {classes});
    const auto as_labels = [&](Value each) { return broadcast_in_dim(each, pairs, {0, 1}); };
    const auto as_classes = [&](Value each) { return broadcast_in_dim(each, pairs, {0, 2}); };
    // A sample's labels end at its first -1.
    const Value listed = scan(reshape(convert(target, DType::I32), x.dims()), 1, 0, minimum);
    const Value labels =
        as_labels(select(listed < 0, -1, reshape(convert(target, DType::I32), x.dims())));
    const Value mentions = reduce_sum(convert(eq(labels, iota_like(labels, 2)), x.dtype()), {1});
    is_label = mentions > 0;
    hinges = 1 - as_labels(x) + as_classes(x);
    weights = select((hinges > 0) & ~as_classes(is_label), as_labels(mentions) / classes, 0);
  }

  Value is_label, hinges, weights;
};

LOWER("multilabel_margin_loss_forward", [](Op& op, Value x, Value target, int64_t reduction) {
  const LabelMargins margins(op, x, target);
  const Value losses =
      reduce_sum(select(margins.weights > 0, margins.weights * margins.hinges, 0), {1, 2});
  return Values{convert(reduced(x.rank() < 2 ? reshape(losses, {}) : losses, reduction), x.dtype()),
                reshape(convert(margins.is_label, x.dtype()), target.dims())};
});

LOWER("multilabel_margin_loss_backward",
      [](Op& op, Value grad, Value x, Value target, int64_t reduction) {
        const Value weights = LabelMargins(op, x, target).weights;
        const Value slopes = reduce_sum(weights, {1}) - reduce_sum(weights, {2});
        const Value scale = widen(grad) / (reduction == kMean ? slopes.size(0) : 1);
        return convert(reshape(slopes * reshape(scale, {scale.numel(), 1}), x.dims()), x.dtype());
      });

}  // namespace
}  // namespace torch_tpu::ops
