// Ops that merge or choose a sparse tensor's entries.
#include <ATen/ops/_validate_compressed_sparse_indices.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "device/sparse/entries.h"

namespace torch_tpu::device::sparse {
namespace {

Tensor coalesce(const Tensor& self) {
  if (self._nnz() < 2) return self.clone()._coalesced_(true);
  const Tensor indices = self._indices();
  const Tensor ranks = distinct_ranks(indices, self);
  at::DimVector sizes(self._values().sizes());
  sizes[0] = ranks.max().item<int64_t>() + 1;
  return make_coo(indices.new_zeros({indices.size(0), sizes[0]}).index_copy_(1, ranks, indices),
                  self._values().new_zeros(sizes).index_add_(0, ranks, self._values()),
                  self.sizes(), true);
}

void check_mask(const Tensor& self, const Tensor& mask) {
  TORCH_CHECK(mask.is_sparse(), "sparse_mask(): expected a sparse mask, but got ", mask.layout());
  TORCH_CHECK(self.sizes() == mask.sizes(), "sparse_mask(): operands have incompatible sizes; ",
              "self has size ", self.sizes(), " but mask has size ", mask.sizes());
  TORCH_CHECK(self.device() == mask.device(), "sparse_mask(): self is on ", self.device(),
              " but mask is on ", mask.device());
  TORCH_CHECK(is_dense(self) || self.sparse_dim() == mask.sparse_dim(),
              "sparse_mask(): the number of sparse dimensions in `self` should match that of the "
              "`mask`");
}

Tensor sparse_mask(const Tensor& self, const Tensor& mask) {
  check_mask(self, mask);
  if (self.is_same(mask)) return self;
  if (!is_dense(self)) return with_values(mask, look_up(self, mask._indices()).first);
  return with_values(mask, elements_for(mask, self).expand(mask._values().sizes()).clone());
}

// The entries of `self`, as zeros where `mask` has none.
Tensor project(const Tensor& self, const Tensor& mask, bool once_for_each_match) {
  check_mask(self, mask);
  const Tensor values = self._values();
  const Tensor matches = per_entry(look_up(mask, self._indices()).second, values);
  const Tensor kept = at::where(matches.gt(0), values, values.new_zeros({}));
  return with_values(self, once_for_each_match ? kept.mul(matches).to(kept.dtype()) : kept);
}

Tensor index_select(const Tensor& self, int64_t dim, const Tensor& index) {
  TORCH_CHECK_INDEX(self.dim() > 0, "index_select() cannot be applied to a 0-dim tensor.");
  TORCH_CHECK_INDEX(index.dim() == 1 && index.scalar_type() == at::kLong && is_dense(index),
                    "index_select() argument index must be 1-D strided (non-sparse) long-tensor.");
  dim = at::maybe_wrap_dim(dim, self.dim());
  const int64_t size = self.size(dim);
  at::DimVector sizes(self.sizes());
  sizes[dim] = index.size(0);
  const Tensor wanted = at::where(index.lt(0), index.add(size), index);
  if (dim >= self.sparse_dim()) {
    return make_coo(self._indices().clone(),
                    self._values().index_select(dim - self.sparse_dim() + 1, wanted), sizes, false);
  }
  TORCH_CHECK_INDEX(wanted.ge(0).logical_and(wanted.lt(size)).all().item<bool>(),
                    "index_select(): index out of range for tensor of size ", self.sizes(),
                    " at dimension ", dim);
  const auto [places, entries] = equal_pairs(wanted, self._indices()[dim]);
  const Tensor indices = self._indices().index_select(1, entries);
  indices[dim].copy_(places);
  return make_coo(indices, self._values().index_select(0, entries), sizes, false);
}

// It is called on loading, or where the user has asked for checks, and must raise at once.
void validate_on_host(bool by_rows, const Tensor& compressed, const Tensor& plain, int64_t lines,
                      int64_t size, int64_t entries) {
  at::_validate_compressed_sparse_indices(by_rows, compressed.cpu(), plain.cpu(), lines, size,
                                          entries);
}

}  // namespace

void register_selections(const Libraries& libraries) {
  libraries.own.def("distinct_ranks(Tensor indices, bool fit_32_bits) -> Tensor");
  libraries.own.def("sum_duplicates(Tensor indices, Tensor values, bool fit_32_bits) -> Tensor");
  libraries.own.def(
      "merge_duplicates(Tensor indices, Tensor values, bool fit_32_bits) -> (Tensor, Tensor, "
      "Tensor)");
  libraries.coo.impl("_coalesce", TORCH_FN(coalesce));
  libraries.coo.impl("sparse_mask", TORCH_FN(sparse_mask));
  libraries.coo.impl("_sparse_mask_projection", TORCH_FN(project));
  libraries.coo.impl("index_select", TORCH_FN(index_select));
  libraries.dense.impl("_validate_compressed_sparse_indices", TORCH_FN(validate_on_host));
}

}  // namespace torch_tpu::device::sparse
