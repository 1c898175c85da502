// Sums and elementwise products with a sparse operand.
#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_sparse_broadcast_to.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "device/sparse/entries.h"

namespace torch_tpu::device::sparse {
namespace {

// It costs the entries, and never the whole of `dense`.
void add_into(Tensor& dense, const Tensor& coo, const at::Scalar& alpha) {
  if (coo._nnz() == 0) return;
  const Tensor indices = coo._indices();
  const bool is_narrow = at::isReducedFloatingType(dense.scalar_type());
  const Tensor values = coo._values().to(is_narrow ? at::kFloat : dense.scalar_type());
  if (coo.sparse_dim() == 0) {
    dense.add_(values.sum(0, false, values.scalar_type()), alpha);
  } else if (is_narrow) {
    // A scatter that adds in float32 would convert all of it.
    const Tensor terms = coo.is_coalesced() ? values : sum_duplicates(indices, values, coo);
    const Tensor sums = widened(dense.index(coordinates(indices))).add(terms, alpha);
    dense.index_put_(coordinates(indices), sums.to(dense.scalar_type()));
  } else if (coo.sparse_dim() == 1) {
    dense.index_add_(0, indices[0], values, alpha);
  } else {
    dense.index_put_(coordinates(indices), alpha.equal(1) ? values : values.mul(alpha), true);
  }
}

// The entries of both. As on the CPU, the sum of coalesced tensors is coalesced.
Tensor joined(const Tensor& a, const Tensor& b, const at::Scalar& alpha) {
  const at::ScalarType type = at::result_type(a, b);
  const Tensor terms = b._values().to(type);
  Tensor scaled = with_values(b, alpha.equal(1) ? terms.clone() : terms.mul(alpha));
  if (b._nnz() == 0) return with_values(a, a._values().to(type, false, /*copy=*/true));
  if (a._nnz() == 0) return scaled;
  TORCH_CHECK(a.sparse_dim() == b.sparse_dim(),
              "add: expected 'self' and 'other' to have same density, but 'self' has ",
              a.sparse_dim(), " sparse dimensions while 'other' has ", b.sparse_dim());
  const Tensor sum = make_coo(at::cat({a._indices(), b._indices()}, 1),
                              at::cat({a._values().to(type), scaled._values()}), a.sizes(), false);
  // A running sum, such as SGD's momentum, must not outgrow its dense form for ever.
  const bool overflows = sum._values().numel() / 4 > sum.numel();
  return (a.is_coalesced() && b.is_coalesced()) || overflows ? sum.coalesce() : sum;
}

Tensor& add_out(const Tensor& self, const Tensor& other, const at::Scalar& alpha, Tensor& out) {
  if (is_dense(other) && !self.is_sparse())
    return add_out(alpha.equal(1) ? other : other.mul(alpha), self, 1, out);
  TORCH_CHECK(!is_dense(other),
              "add(sparse, dense) is not supported. Use add(dense, sparse) instead.");
  TORCH_CHECK(self.sizes() == other.sizes(),
              "add: expected sizes of 'self' and 'other' to match, but ", self.sizes(),
              " != ", other.sizes());
  TORCH_CHECK(self.device() == other.device() && self.device() == out.device(),
              "add: expected all tensors to be on the same device, but got ", self.device(), ", ",
              other.device(), " and ", out.device());
  if (!is_dense(self)) {
    TORCH_CHECK(self.layout() == other.layout(), "add: expected one sparse layout, but got ",
                self.layout(), " and ", other.layout());
    return assign(out, in_layout_of(self, joined(as_coo(self), as_coo(other), alpha)));
  }
  const at::ScalarType type = at::result_type(self, other);
  const bool in_place = out.is_same(self) && at::canCast(type, out.scalar_type());
  Tensor sum = in_place ? out : self.to(type, false, /*copy=*/true);
  add_into(sum, as_coo(other), alpha);
  return in_place ? out : assign(out, sum);
}

Tensor& scale_out(const Tensor& coo, const Tensor& dense, Tensor& out) {
  const auto sizes = at::infer_size_dimvector(coo.sizes(), dense.sizes());
  const bool grows = coo.sizes() != at::IntArrayRef(sizes);
  TORCH_CHECK(!grows || !out.is_same(coo), "output with shape ", coo.sizes(),
              " doesn't match the broadcast shape ", sizes);
  const Tensor whole = grows ? at::_sparse_broadcast_to(coo, sizes) : coo;
  const Tensor factors = dense.dim() == 0 ? dense : elements_for(whole, dense);
  if (out.is_same(coo)) {
    out._values().mul_(factors);
    return out;
  }
  const Tensor values = whole._values().to(at::result_type(coo, dense));
  return assign(out, with_values(whole, values.mul(factors).to(values.scalar_type())));
}

Tensor& mul_out(const Tensor& self, const Tensor& other, Tensor& out) {
  if (is_dense(other) || (other.dim() == 0 && self.is_sparse()))
    return scale_out(self, other.to_dense(), out);
  if (is_dense(self) || self.dim() == 0) return scale_out(other, self.to_dense(), out);
  TORCH_CHECK(self.sizes() == other.sizes() && self.sparse_dim() == other.sparse_dim(),
              "mul: expected 'self' and 'other' to have same sizes and sparse dimensions when both "
              "are sparse, but got ",
              self.sizes(), " and ", other.sizes());
  const auto [factors, matches] = look_up(other, self._indices());
  const Tensor products = self._values().mul(factors);
  if (!self.is_coalesced() || !other.is_coalesced()) {
    const Tensor zero = products.new_zeros({});
    return assign(out,
                  with_values(self, at::where(per_entry(matches.gt(0), products), products, zero)));
  }
  const Tensor shared = matches.nonzero().squeeze(1);
  return assign(out, make_coo(self._indices().index_select(1, shared),
                              products.index_select(0, shared), self.sizes(), true));
}

}  // namespace

void register_arithmetic(const Libraries& libraries) {
  libraries.coo.impl("add.out", TORCH_FN(add_out));
  libraries.compressed.impl("add.out", TORCH_FN(add_out));
  libraries.coo.impl("mul.out", TORCH_FN(mul_out));
}

}  // namespace torch_tpu::device::sparse
