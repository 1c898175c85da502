// Matrix products with a sparse operand.
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "device/sparse/entries.h"

namespace torch_tpu::device::sparse {
namespace {

// The entries of a sparse matrix. Those of a batch make one matrix, with a block for each on its
// diagonal.
struct Matrix {
  explicit Matrix(const Tensor& sparse) {
    TORCH_CHECK(sparse.dense_dim() == 0, "expected a sparse matrix of scalars, but it has ",
                sparse.dense_dim(), " dense dimensions");
    const Tensor coo = as_coo(sparse);
    const Tensor indices = coo._indices();
    rows = indices[-2];
    columns = indices[-1];
    values = coo._values();
    int64_t batches = 1;
    for (int64_t axis = coo.dim() - 3; axis >= 0; batches *= coo.size(axis--)) {
      rows = rows.add(indices[axis], batches * coo.size(-2));
      columns = columns.add(indices[axis], batches * coo.size(-1));
    }
    height = batches * coo.size(-2);
  }

  Tensor times(const Tensor& dense) const { return spread(rows, columns, dense, height); }
  /// The rows of `dense` at `from`, each times its entry's value, summed at `to`.
  Tensor spread(const Tensor& to, const Tensor& from, const Tensor& dense, int64_t size) const {
    const Tensor shape = dense.new_empty({size, dense.size(1)});
    return call_own("torch_tpu::sparse_product", {shape, to, from, values, dense})[0].toTensor();
  }
  /// The elements of a bᵀ at the entries.
  Tensor sample(const Tensor& a, const Tensor& b) const {
    return call_own("torch_tpu::sampled_product", {rows, columns, a, b})[0].toTensor();
  }

  Tensor rows, columns, values;
  int64_t height;
};

void check_factors(const Tensor& a, const Tensor& b, int64_t rank) {
  TORCH_CHECK(a.dim() == rank && b.dim() == rank, "expected factors of ", rank,
              " dimensions, but got ", a.sizes(), " and ", b.sizes());
  TORCH_CHECK(
      a.size(-1) == b.size(-2) && a.sizes().slice(0, rank - 2) == b.sizes().slice(0, rank - 2),
      "mat1 and mat2 shapes cannot be multiplied (", a.sizes(), " and ", b.sizes(), ")");
  TORCH_CHECK(a.scalar_type() == b.scalar_type(), "expected mat1 and mat2 to have the same dtype, ",
              "but got ", a.scalar_type(), " and ", b.scalar_type());
  TORCH_CHECK(a.device() == b.device(), "Expected all tensors to be on the same device, but got ",
              a.device(), " and ", b.device());
}

Tensor sparse_times_sparse(const Tensor& a, const Tensor& b) {
  check_factors(a, b, 2);
  const Matrix left(a);
  const Matrix right(b);
  const auto [i, j] = equal_pairs(left.columns, right.rows);
  return make_coo(at::stack({left.rows.index_select(0, i), right.columns.index_select(0, j)}),
                  left.values.index_select(0, i).mul(right.values.index_select(0, j)),
                  {a.size(0), b.size(1)}, false)
      .coalesce();
}

// It is dense if either factor is, and else COO.
Tensor product(const Tensor& a, const Tensor& b) {
  check_factors(a, b, 2);
  if (is_dense(a)) return is_dense(b) ? a.mm(b) : Matrix(b.t()).times(a.t()).t().contiguous();
  return is_dense(b) ? Matrix(a).times(b) : sparse_times_sparse(a, b);
}

// As in BLAS, a beta of 0 hides NaN.
Tensor scaled_sum(const Tensor& self, const Tensor& term, const at::Scalar& beta,
                  const at::Scalar& alpha) {
  Tensor scaled = alpha.equal(1) ? term : term.mul(alpha);
  if (beta.equal(0)) return scaled;
  TORCH_CHECK(self.scalar_type() == term.scalar_type(), "expected input to have dtype ",
              term.scalar_type(), ", but got ", self.scalar_type());
  return scaled.add(is_dense(self) ? self.expand(term.sizes()) : as_coo(self), beta);
}

Tensor addmm(const Tensor& self, const Tensor& a, const Tensor& b, const at::Scalar& beta,
             const at::Scalar& alpha) {
  const Tensor term = product(a, b);
  if (is_dense(self)) return scaled_sum(self, term.to_dense(), beta, alpha);
  return in_layout_of(self, scaled_sum(self, term.to_sparse(), beta, alpha));
}

Tensor& addmm_out(const Tensor& self, const Tensor& a, const Tensor& b, const at::Scalar& beta,
                  const at::Scalar& alpha, Tensor& out) {
  return assign(out, sparse::addmm(self, a, b, beta, alpha));
}

Tensor& addmm_(Tensor& self, const Tensor& a, const Tensor& b, const at::Scalar& beta,
               const at::Scalar& alpha) {
  return addmm_out(self, a, b, beta, alpha, self);
}

Tensor& addmv_out(const Tensor& self, const Tensor& matrix, const Tensor& vector,
                  const at::Scalar& beta, const at::Scalar& alpha, Tensor& out) {
  TORCH_CHECK(vector.dim() == 1, "addmv: Expected vec to be 1-D");
  return assign(out,
                scaled_sum(self, product(matrix, vector.unsqueeze(1)).squeeze(1), beta, alpha));
}

Tensor bmm(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(!is_dense(a) && is_dense(b), "bmm_sparse: Tensor 'mat2' must be dense");
  check_factors(a, b, 3);
  return Matrix(a).times(b.flatten(0, 1)).view({a.size(0), a.size(1), b.size(2)});
}

Tensor& bmm_out(const Tensor& a, const Tensor& b, Tensor& out) {
  return assign(out, sparse::bmm(a, b));
}

// The product as the rows in which `a` has entries.
Tensor hspmm(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(a.is_sparse() && is_dense(b), "hspmm: expected a sparse and a dense matrix");
  check_factors(a, b, 2);
  const Matrix matrix(a);
  const Tensor rows = matrix.rows.unsqueeze(0);
  const Tensor filled = make_coo(rows, matrix.values, {a.size(0)}, false).coalesce()._indices();
  return make_coo(filled, matrix.spread(distinct_ranks(rows, a), matrix.columns, b, filled.size(1)),
                  {a.size(0), b.size(1)}, true);
}

Tensor sampled_addmm(const Tensor& self, const Tensor& a, const Tensor& b, const at::Scalar& beta,
                     const at::Scalar& alpha) {
  TORCH_CHECK(self.layout() == at::kSparseCsr && is_dense(a) && is_dense(b),
              "sampled_addmm: Expected self to have sparse csr layout, and strided factors");
  TORCH_CHECK(a.dim() >= 2, "sampled_addmm: Expected mat1 to be a matrix, got ", a.dim(), "-D");
  check_factors(a, b, a.dim());
  at::DimVector sizes(a.sizes());
  sizes.back() = b.size(-1);
  TORCH_CHECK(self.dim() >= 2 && self.size(-2) == a.size(-2) && self.size(-1) == b.size(-1),
              "sampled_addmm: self has sizes ", self.sizes(), " and the product ", sizes);
  const auto in_each_batch = [&](const Tensor& part) {
    std::vector<int64_t> shape(sizes.begin(), sizes.end() - 1);
    shape.back() = part.size(-1);
    return part.expand(shape).contiguous();
  };
  const Tensor mask = at::_sparse_compressed_tensor_unsafe(
      in_each_batch(self.crow_indices()), in_each_batch(self.col_indices()),
      in_each_batch(self.values()), sizes, self.options());
  const Tensor dots = Matrix(mask).sample(a.flatten(0, -2), b.mT().flatten(0, -2));
  return with_values(mask,
                     scaled_sum(mask.values(), dots.view(mask.values().sizes()), beta, alpha));
}

Tensor& sampled_addmm_out(const Tensor& self, const Tensor& a, const Tensor& b,
                          const at::Scalar& beta, const at::Scalar& alpha, Tensor& out) {
  return assign(out, sampled_addmm(self, a, b, beta, alpha));
}

bool is_extreme(std::string_view how) {
  const bool extreme = how == "amax" || how == "max" || how == "amin" || how == "min";
  TORCH_CHECK(extreme || how == "sum" || how == "mean",
              "sparse_mm_reduce: reduce must be sum, mean, amax or amin, got ", how);
  return extreme;
}

Tensor per_row(const Tensor& csr, const Tensor& x) {
  return x.div(csr.crow_indices().diff().clamp_min(1).unsqueeze(1));
}

// With each element's winning entry for an extreme, or the number of entries in an empty row.
std::tuple<Tensor, Tensor> mm_reduce(const Tensor& self, const Tensor& dense,
                                     std::string_view how) {
  TORCH_CHECK(self.layout() == at::kSparseCsr && is_dense(dense) && self.is_floating_point(),
              "sparse_mm_reduce: expected a CSR matrix of floats and a dense one");
  check_factors(self, dense, 2);
  const Matrix matrix(self);
  const Tensor index_like = self.col_indices();
  if (!is_extreme(how)) {
    const Tensor sums = matrix.times(dense);
    return {how == "mean" ? per_row(self, sums) : sums, index_like.new_empty({0})};
  }
  const int64_t entries = matrix.values.size(0);
  const Tensor terms = dense.index_select(0, matrix.columns).mul(matrix.values.unsqueeze(1));
  const Tensor at = matrix.rows.unsqueeze(1).expand(terms.sizes());
  const Tensor best =
      dense.new_zeros({self.size(0), dense.size(1)})
          .scatter_reduce(0, at, terms, how.ends_with("max") ? "amax" : "amin", false);
  const Tensor wins = terms.eq(best.index_select(0, matrix.rows)).logical_or(terms.isnan());
  const Tensor places = at::arange(entries, index_like.options()).unsqueeze(1);
  return {best, index_like.new_full(best.sizes(), entries)
                    .scatter_reduce(0, at, at::where(wins, places, entries), "amin")};
}

std::tuple<Tensor, Tensor> mm_reduce_backward(const Tensor& self, const Tensor& grad,
                                              const Tensor& dense, std::string_view how,
                                              const Tensor& winners, std::array<bool, 2> wanted) {
  const Matrix matrix(self);
  Tensor of_values;
  Tensor of_dense;
  if (is_extreme(how)) {
    const Tensor places = at::arange(matrix.values.size(0), winners.options()).unsqueeze(1);
    const Tensor won = winners.index_select(0, matrix.rows).eq(places);
    const Tensor shares = grad.index_select(0, matrix.rows);
    of_values = at::where(won, shares.mul(dense.index_select(0, matrix.columns)), 0).sum(1);
    of_dense = dense.new_zeros(dense.sizes())
                   .index_add(0, matrix.columns,
                              at::where(won, shares.mul(matrix.values.unsqueeze(1)), 0));
  } else {
    const Tensor shares = how == "mean" ? per_row(self, grad) : grad;
    of_values = matrix.sample(shares, dense);
    of_dense = matrix.spread(matrix.columns, matrix.rows, shares, dense.size(0));
  }
  return {wanted[0] ? with_values(self, of_values) : Tensor(), wanted[1] ? of_dense : Tensor()};
}

}  // namespace

void register_products(const Libraries& libraries) {
  libraries.own.def(
      "sparse_product(Tensor like, Tensor rows, Tensor columns, Tensor values, Tensor dense) -> "
      "Tensor");
  libraries.own.def("sampled_product(Tensor rows, Tensor columns, Tensor a, Tensor b) -> Tensor");
  for (torch::Library* library : {&libraries.coo, &libraries.compressed}) {
    library->impl("addmm", TORCH_FN(addmm));
    library->impl("addmm.out", TORCH_FN(addmm_out));
    library->impl("addmm_", TORCH_FN(addmm_));
    library->impl("bmm", TORCH_FN(bmm));
    library->impl("bmm.out", TORCH_FN(bmm_out));
  }
  libraries.coo.impl("_sparse_sparse_matmul", TORCH_FN(sparse_times_sparse));
  libraries.coo.impl("hspmm", TORCH_FN(hspmm));
  libraries.compressed.impl("addmv.out", TORCH_FN(addmv_out));
  libraries.compressed.impl("sparse_sampled_addmm", TORCH_FN(sampled_addmm));
  libraries.compressed.impl("sparse_sampled_addmm.out", TORCH_FN(sampled_addmm_out));
  libraries.compressed.impl("_sparse_mm_reduce_impl", TORCH_FN(mm_reduce));
  libraries.compressed.impl("_sparse_mm_reduce_impl_backward", TORCH_FN(mm_reduce_backward));
}

}  // namespace torch_tpu::device::sparse
