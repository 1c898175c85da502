// Matrix and vector products.
#include "ops/linalg/matmul.h"

#include "base/policy.h"

namespace torch_tpu::ops {
namespace {

Value summed_products(Value lhs, Value rhs, const DotAxes& axes, const Dims& result) {
  const Dims all = concat(result, take(lhs.dims(), axes.lhs_contracting));
  const Dims summed = range(std::ssize(result), std::ssize(all));
  int64_t next = std::ssize(axes.lhs_batching);
  const auto spread = [&](Value x, const Dims& batching, const Dims& contracting) {
    const Dims free = other_axes(x.rank(), concat(batching, contracting));
    const Dims places = concat(range(std::ssize(batching)), range(next, next + std::ssize(free)));
    next += std::ssize(free);
    return broadcast_in_dim(transpose(x, concat(concat(batching, free), contracting)), all,
                            concat(places, summed));
  };
  const Value left = spread(lhs, axes.lhs_batching, axes.lhs_contracting);
  const Value terms = left * spread(rhs, axes.rhs_batching, axes.rhs_contracting);
  return summed.empty() ? terms : reduce(terms, 0, summed, [](Value a, Value b) { return a + b; });
}

// The CPU compiler keeps a product of up to 3 rows and 3 columns from Eigen, and adds its terms in
// one chain. The covariance of a few variables is such a product.
bool is_long_and_thin(Value a, Value b, int64_t batch) {
  constexpr int64_t kMostLines = 3;
  constexpr int64_t kLongestChain = 1024;
  return is_inexact(a.dtype()) && a.size(-1) > kLongestChain &&
         count(a, range(batch, a.rank() - 1)) <= kMostLines &&
         count(b, range(batch + 1, b.rank())) <= kMostLines;
}

}  // namespace

Value tensordot(Value lhs, Value rhs, const DotAxes& axes, Precision precision, DType result) {
  const Dims dims = dot_dims(lhs, rhs, axes);
  const int64_t terms = product(dims) * product(take(lhs.dims(), axes.lhs_contracting));
  const bool small_and_wide =
      real_type(result) == DType::F64 && result == lhs.dtype() && terms <= policy::kMostSummedTerms;
  const bool of_vectors = is_inexact(result) && terms == lhs.numel() && terms == rhs.numel();
  return terms > 0 && (small_and_wide || of_vectors)
             ? summed_products(convert(lhs, result), convert(rhs, result), axes, dims)
             : dot_general(lhs, rhs, axes, precision, result);
}

Value contract(Op& op, Precision precision, Value a, Value b, int64_t batch) {
  require(a.dtype() == b.dtype(), "expected both operands to have the same dtype");
  accept_only(a.dtype() != DType::Bool, "not implemented for Bool");
  if (is_integer(a.dtype()) && byte_size(a.dtype()) == 8 && !op.target().has_int64_contractions) {
    const int64_t shared = a.rank() - 1;
    require(a.size(shared) == b.size(batch), "the shapes cannot be multiplied");
    const Dims dims = concat(a.dims(), take(b.dims(), range(batch + 1, b.rank())));
    const Dims b_axes = concat(range(batch), range(shared, std::ssize(dims)));
    return reduce_sum(
        broadcast_in_dim(a, dims, range(a.rank())) * broadcast_in_dim(b, dims, b_axes), {shared});
  }
  if (in_one_pass(op, a.dtype(), precision)) {
    a = rounded_if_cheaper(a);
    b = rounded_if_cheaper(b);
  }
  precision = precision_for(a.dtype(), precision);
  // The CPU compiler's kernels for 16-bit operands are slower than widening them.
  const auto operand = [&](Value x) { return op.target().uses_eigen ? widen(x) : x; };
  const DotAxes axes{{a.rank() - 1}, {batch}, range(batch), range(batch)};
  if (op.target().uses_eigen && is_long_and_thin(a, b, batch))
    return summed_products(widen(a), widen(b), axes, dot_dims(a, b, axes));
  // For a few rows, Eigen spends most of its time packing a linear layer's transposed weight. On
  // the left, the weight needs no transposing.
  constexpr int64_t kFewRows = 64;
  if (op.target().uses_eigen && b.rank() == 2 &&
      b.builder().made_by(b, "stablehlo.transpose") != nullptr &&
      a.numel() <= kFewRows * b.size(0) && a.numel() < b.numel()) {
    const Value swapped = tensordot(operand(transpose(b, {1, 0})), operand(a),
                                    {{1}, {a.rank() - 1}}, precision, widened(a.dtype()));
    return transpose(optimization_barrier({swapped})[0], concat(range(1, a.rank()), {0}));
  }
  return tensordot(operand(a), operand(b), axes, precision, widened(a.dtype()));
}

namespace {

Value as_result(Op& op, Precision precision, Value product) {
  const DType dtype = op.result().dtype;
  if (in_one_pass(op, dtype, precision)) op.builder().annotate(product, kOnePassMatmul, {product});
  return convert(product, dtype);
}

// PyTorch merges the leading axes of a linear layer's input. A TPU compiler that sees them apart
// can lay them out to suit their other uses.
Value unmerged(Value a) {
  const Instruction* merge = a.builder().made_by(a, "stablehlo.reshape");
  if (merge == nullptr || a.rank() != 2) return a;
  Dims rows = merge->operands[0].dims();
  while (!rows.empty() && product(rows) > a.size(0)) rows.pop_back();
  return rows.size() > 1 && product(rows) == a.size(0) ? reshape(a, concat(rows, {a.size(1)})) : a;
}

LOWER("mm bmm", [](Op& op, Precision precision, Value a, Value b) {
  return as_result(op, precision, contract(op, precision, unmerged(a), b, a.rank() - 2));
});

Value with_bias(Value product, Value bias, DType dtype, const Factor& beta) {
  require(bias.dtype() == dtype, "expected the bias to have the dtype of the matrices");
  const Value scaled = beta * broadcast_to(widen(bias), product.dims());
  // With a beta of 0, NaN in the bias must not reach the result.
  return product + (beta.is_one() ? scaled : select(eq(beta.to(scaled.dtype()), 0), 0, scaled));
}

Value matmul_add(Op& op, Precision precision, Value bias, Value a, Value b, Factor beta,
                 Factor alpha) {
  const Value product =
      alpha *
      contract(op, precision, bias.rank() == 1 && b.rank() == 2 ? unmerged(a) : a, b, a.rank() - 2);
  return as_result(op, precision, with_bias(product, bias, a.dtype(), beta));
}
LOWER("addmm baddbmm addmv", matmul_add);

// The `out_dtype` forms, which leave the sums of 16-bit products in float32.
Value unrounded(Op& op, Precision precision, Value a, Value b, int64_t batch, DType dtype) {
  require(a.rank() == batch + 2 && b.rank() == batch + 2, "expected two ", batch + 2, "-D tensors");
  require(dtype == a.dtype() ||
              (dtype == DType::F32 && is_float(a.dtype()) && byte_size(a.dtype()) == 2),
          "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs");
  return contract(op, precision, a, b, batch);
}

template <int64_t batch>
Value matmul_to(Op& op, Precision precision, Value a, Value b, DType dtype) {
  return convert(unrounded(op, precision, a, b, batch, dtype), dtype);
}
LOWER("mm.dtype", matmul_to<0>);
LOWER("bmm.dtype", matmul_to<1>);

template <int64_t batch>
Value matmul_add_to(Op& op, Precision precision, Value bias, Value a, Value b, DType dtype,
                    Factor beta, Factor alpha) {
  const Value product = alpha * unrounded(op, precision, a, b, batch, dtype);
  return convert(with_bias(product, bias, bias.dtype() == dtype ? dtype : a.dtype(), beta), dtype);
}
LOWER("addmm.dtype", matmul_add_to<0>);
LOWER("baddbmm.dtype", matmul_add_to<1>);

// The sum over the batch joins the contraction.
LOWER("addbmm",
      [](Op& op, Precision precision, Value bias, Value a, Value b, Factor beta, Factor alpha) {
        require(a.rank() == 3 && b.rank() == 3 && a.size(0) == b.size(0) && a.size(2) == b.size(1),
                "the batches cannot be multiplied");
        const int64_t shared = a.size(0) * a.size(2);
        const Value product =
            contract(op, precision, reshape(transpose(a, {1, 0, 2}), {a.size(1), shared}),
                     reshape(b, {shared, b.size(2)}), 0);
        return convert(with_bias(alpha * product, bias, a.dtype(), beta), a.dtype());
      });

LOWER("linalg_cross", [](Value a, Value b, int64_t dim) {
  accept_only(a.dtype() != DType::Bool, "not implemented for Bool");
  const int64_t axis = wrap_dim(dim, a.rank());
  const auto turned = [&](Value x, int64_t by) {
    return widen(concatenate({slice_in_dim(x, axis, by, 3), slice_in_dim(x, axis, 0, by)}, axis));
  };
  return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1);
});

Value dot(Op& op, Precision precision, Value a, Value b) {
  require(a.rank() == 1 && b.rank() == 1, "1D tensors expected");
  return convert(contract(op, precision, a, b, 0), a.dtype());
}
LOWER("dot", dot);
LOWER("vdot", [](Op& op, Precision p, Value a, Value b) { return dot(op, p, conj(a), b); });

}  // namespace
}  // namespace torch_tpu::ops
