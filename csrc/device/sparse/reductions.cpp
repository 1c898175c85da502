// Reductions and softmax over a sparse tensor's entries.
#include <ATen/WrapDimUtils.h>
#include <torch/library.h>

#include "device/sparse/entries.h"

namespace torch_tpu::device::sparse {
namespace {

// The entries of a COO tensor that differ only along some of its sparse axes.
class Lines {
 public:
  Lines(const Tensor& coo, at::IntArrayRef axes)
      : ranks_(distinct_ranks(without_axes(coo._indices(), axes), coo)) {}

  /// For each entry, the reduction of its line, named as for scatter_reduce.
  Tensor reduce(const Tensor& values, const char* how) const {
    const Tensor at = per_entry(ranks_, values).expand(values.sizes());
    const Tensor blank = values.new_zeros(values.sizes());
    return (std::string_view(how) == "sum" ? blank.index_add(0, ranks_, values)
                                           : blank.scatter_reduce(0, at, values, how, false))
        .index_select(0, ranks_);
  }

 private:
  Tensor ranks_;
};

template <bool kLog>
Tensor softmax(const Tensor& input, int64_t dim, bool half_to_float) {
  TORCH_CHECK(input.is_floating_point(), "softmax is not implemented for ", input.scalar_type());
  const Tensor self = input.coalesce();
  dim = at::maybe_wrap_dim(dim, self.dim());
  const at::ScalarType type = half_to_float ? at::kFloat : self.scalar_type();
  const Tensor values = widened(self._values());
  if (dim >= self.sparse_dim() && self.dim() > 0) {
    const int64_t axis = dim - self.sparse_dim() + 1;
    return with_values(self, (kLog ? values.log_softmax(axis) : values.softmax(axis)).to(type));
  }
  const Lines lines(self, dim);
  const Tensor shifted = values.sub(lines.reduce(values, "amax"));
  const Tensor sums = lines.reduce(shifted.exp(), "sum");
  return with_values(self, (kLog ? shifted.sub(sums.log()) : shifted.exp().div(sums)).to(type));
}

template <bool kLog>
Tensor softmax_backward(const Tensor& grad, const Tensor& output, int64_t dim,
                        const Tensor& input) {
  const Tensor self = output.coalesce();
  dim = at::maybe_wrap_dim(dim, self.dim());
  const Tensor y = widened(self._values());
  const Tensor dy = widened(grad.sparse_mask(self)._values());
  const Tensor terms = kLog ? dy : dy.mul(y);
  const Tensor sums = dim >= self.sparse_dim() && self.dim() > 0
                          ? terms.sum(dim - self.sparse_dim() + 1, true)
                          : Lines(self, dim).reduce(terms, "sum");
  const Tensor dx = kLog ? dy.sub(y.exp().mul(sums)) : y.mul(dy.sub(sums));
  return with_values(self, dx.to(input.scalar_type()));
}

// `grad` is dense if every sparse axis was summed.
Tensor sum_backward(const Tensor& grad, const Tensor& input, at::IntArrayRef dims) {
  const Tensor self = input.coalesce();
  std::vector<int64_t> axes = dims.vec();
  at::maybe_wrap_dims(axes, self.dim());
  std::ranges::sort(axes);
  const Tensor kept = without_axes(self._indices(), axes);
  Tensor values = kept.size(0) == 0 ? grad.to_dense().unsqueeze(0)
                  : is_dense(grad)  ? grad.index(coordinates(kept))
                                    : look_up(grad, kept).first;
  for (int64_t axis : axes) {
    if (axis >= self.sparse_dim()) values = values.unsqueeze(axis - self.sparse_dim() + 1);
  }
  return with_values(self, values.expand(self._values().sizes()).clone());
}

template <bool kSum>
Tensor reduce_csr(const Tensor& self, at::IntArrayRef dims, bool keepdim,
                  std::optional<at::ScalarType> dtype) {
  TORCH_CHECK(keepdim, "reduction operations on CSR tensors with keepdim=False is unsupported");
  TORCH_CHECK(self.layout() == at::kSparseCsr && self.dim() == 2, "expected a CSR matrix, but got ",
              self.layout(), " with sizes ", self.sizes());
  std::vector<int64_t> axes = dims.empty() ? std::vector<int64_t>{0, 1} : dims.vec();
  at::maybe_wrap_dims(axes, 2);
  const bool counts = kSum && at::isIntegralType(self.scalar_type(), /*includeBool=*/true);
  const at::ScalarType type = dtype.value_or(counts ? at::kLong : self.scalar_type());
  const Tensor coo = as_coo(self);
  const Tensor indices = coo._indices().clone();
  at::DimVector sizes(self.sizes());
  for (int64_t axis : axes) {
    indices[axis].zero_();
    sizes[axis] = 1;
  }
  const Tensor each =
      Lines(coo, axes).reduce(widened(coo._values().to(type)), kSum ? "sum" : "prod");
  const Tensor pattern = make_coo(indices, each, sizes, false).coalesce();
  const Tensor values =
      each.new_zeros({pattern._nnz()}).index_copy(0, distinct_ranks(indices, coo), each);
  return in_layout_of(self, with_values(pattern, values.to(type)));
}

}  // namespace

void register_reductions(const Libraries& libraries) {
  libraries.coo.impl("_sparse_softmax", TORCH_FN(softmax<false>));
  libraries.coo.impl("_sparse_log_softmax", TORCH_FN(softmax<true>));
  libraries.coo.impl("_sparse_softmax_backward_data", TORCH_FN(softmax_backward<false>));
  libraries.coo.impl("_sparse_log_softmax_backward_data", TORCH_FN(softmax_backward<true>));
  libraries.coo.impl("_sparse_sum_backward", TORCH_FN(sum_backward));
  libraries.compressed.impl("_sparse_csr_sum.dim_dtype", TORCH_FN(reduce_csr<true>));
  libraries.compressed.impl("_sparse_csr_prod.dim_dtype", TORCH_FN(reduce_csr<false>));
}

}  // namespace torch_tpu::device::sparse
