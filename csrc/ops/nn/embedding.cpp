// Embeddings, bags of them, and their gradients.
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

Value embedding(Op& op, Value weights, Value ids) {
  require(weights.rank() == 2, "'weight' must be 2-D");
  return gather(weights, as_coordinates(checked_index(op, ids, weights.size(0))),
                slices_along(0, 2, ids.rank()));
}
LOWER("embedding", embedding);

Value embedding_backward(Value grad, Value ids, int64_t rows, int64_t padding_row,
                         bool scale_by_frequency) {
  ids = convert(ids, index_type(rows));
  const Value zeros = full(grad.builder(), {widened(grad.dtype()), {rows, grad.size(-1)}}, 0);
  const Value at = as_coordinates(padding_row < 0 ? ids : select(eq(ids, padding_row), rows, ids));
  Value sums = scatter(zeros, at, widen(grad), slices_along(0, 2, ids.rank()), plus);
  if (scale_by_frequency) {
    const Value counts = scatter(full(grad.builder(), {ids.dtype(), {rows}}, 0), at,
                                 full_like(ids, 1), {.indexed = {0}}, plus);
    sums = sums / along(convert(maximum(counts, 1), sums.dtype()), sums, 0);
  }
  return convert(sums, grad.dtype());
}
LOWER("embedding_dense_backward", embedding_backward);

// at::native::EmbeddingBagMode
constexpr int64_t kBagSum = 0;
constexpr int64_t kBagMean = 1;
constexpr int64_t kBagMax = 2;

Value rows_at(Value matrix, Value positions) {
  return gather(matrix, as_coordinates(convert(positions, DType::I32)),
                slices_along(0, matrix.rank(), 1));
}

// Gives the bags, and for the gradient: each id's bag (past the last for one that is in none), each
// bag's size, and the id of each maximum.
Values embedding_bag(Op& op, Value weights, Value ids, Value offsets, bool /*scale_by_frequency*/,
                     int64_t mode, bool /*sparse*/, std::optional<Value> factors,
                     bool has_last_offset, int64_t padding_row) {
  accept_only(ids.rank() == 1 && offsets.rank() == 1 && is_integer(offsets.dtype()),
              "expected vectors of ids and offsets");
  require(!factors || (mode == kBagSum && factors->type() == Type{weights.dtype(), ids.dims()}),
          "bad per_sample_weights");
  const int64_t bags = offsets.numel() - (has_last_offset ? 1 : 0);
  Builder& builder = op.builder();
  op.check((offsets <= ids.numel()) & ((iota_like(offsets, 0) > 0) | eq(offsets, 0)),
           Error::Kind::Runtime, "offsets must start at 0, and not exceed the input's length");
  const Value bag =
      select(eq(ids, padding_row), bags, segment_ids(convert(offsets, DType::I32), ids.numel()));
  const auto collect = [&](Value items, const Term& init, const Combiner& combine) {
    Type type = items.type();
    type.dims[0] = bags;
    return scatter(full(builder, type, init), as_coordinates(bag), items,
                   slices_along(0, items.rank(), 1), combine);
  };

  Value rows = widen(embedding(op, real_float(weights), ids));
  if (factors) rows = rows * along(widen(*factors), rows, 0);
  const Value sizes = collect(full_like(bag, 1), 0, plus);
  Value pooled = mode == kBagMax ? collect(rows, -kInfinity, maximum) : collect(rows, 0, plus);
  Value winners = sizes;
  if (mode == kBagMean)
    pooled = pooled / along(convert(maximum(sizes, 1), pooled.dtype()), pooled, 0);
  if (mode == kBagMax && rows.numel() > 0 && bags > 0) {
    const Value first = collect(
        select(eq(rows, rows_at(pooled, bag)) | is_nan(rows), iota_like(rows, 0), ids.numel()),
        ids.numel(), minimum);
    winners = gather(ids, as_coordinates(first), {.indexed = {0}});
  } else if (mode == kBagMax) {
    winners = full(builder, {ids.dtype(), pooled.dims()}, 0);
  }
  if (mode == kBagMax) pooled = select(along(sizes > 0, pooled, 0), pooled, 0);
  return {convert(pooled, weights.dtype()), convert(bag, ids.dtype()), convert(sizes, ids.dtype()),
          convert(winners, ids.dtype())};
}
LOWER("_embedding_bag _embedding_bag_forward_only", embedding_bag);

// The gradient of each id's bag, or zero.
Value for_each_id(Value grad, Value bag) {
  return rows_at(pad_in_dim(widen(grad), 0, 0, 0, 1), bag);
}

// The gradient of each id's row, in a sum or a mean.
Value bag_shares(Value grad, Value bag, Value sizes, int64_t mode, std::optional<Value> factors) {
  Value shares = widen(grad);
  if (mode == kBagMean)
    shares = shares / along(convert(maximum(sizes, 1), shares.dtype()), shares, 0);
  shares = for_each_id(shares, bag);
  return factors ? shares * along(widen(*factors), shares, 0) : shares;
}
LOWER("torch_tpu::embedding_bag_shares",
      [](Value grad, Value bag, Value sizes, int64_t mode, std::optional<Value> factors) {
        require(mode != kBagMax, "max mode does not support sparse weights");
        return convert(bag_shares(grad, bag, sizes, mode, factors), grad.dtype());
      });

Value embedding_bag_backward(Value grad, Value ids, Value bag, Value sizes, Value winners,
                             int64_t rows, bool scale_by_frequency, int64_t mode,
                             std::optional<Value> factors, int64_t padding_row) {
  if (mode == kBagMax) {
    const Value zeros = full(grad.builder(), {widened(grad.dtype()), {rows, grad.size(1)}}, 0);
    const Value at = select(along(sizes > 0, winners, 0), convert(winners, index_type(rows)), rows);
    return convert(scatter(zeros, as_coordinates(at), widen(grad), elements_along(0, 2), plus),
                   grad.dtype());
  }
  const Value shares = bag_shares(grad, bag, sizes, mode, factors);
  return convert(embedding_backward(shares, ids, rows, padding_row, scale_by_frequency),
                 grad.dtype());
}
LOWER("_embedding_bag_dense_backward", embedding_bag_backward);

LOWER("_embedding_bag_per_sample_weights_backward",
      [](Value grad, Value weights, Value ids, const Type& /*offsets*/, Value bag) {
        return convert(reduce_sum(for_each_id(grad, bag) * widen(rows_at(weights, ids)), {1}),
                       grad.dtype());
      });

}  // namespace
}  // namespace torch_tpu::ops
