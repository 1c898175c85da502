#include "device/sparse/entries.h"

#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/native/SparseTensorUtils.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/searchsorted.h>

namespace torch_tpu::device::sparse {
namespace {

using at::sparse_csr::getCompressedPlainIndices;

bool fit_32_bits(const Tensor& of) {
  return std::ranges::all_of(of.sizes(), [](int64_t size) { return size <= INT32_MAX; });
}

}  // namespace

Tensor make_coo(const Tensor& indices, const Tensor& values, at::IntArrayRef sizes,
                bool coalesced) {
  return at::_sparse_coo_tensor_with_dims_and_tensors(
      indices.size(0), values.dim() - 1, sizes, indices, values,
      values.options().layout(at::kSparse), coalesced);
}

Tensor as_coo(const Tensor& sparse) {
  return sparse.is_sparse() ? sparse : sparse.to_sparse(at::kSparse);
}

Tensor in_layout_of(const Tensor& like, const Tensor& coo) {
  if (like.is_sparse()) return coo;
  std::optional<at::DimVector> block;
  if (like.layout() == at::kSparseBsr || like.layout() == at::kSparseBsc)
    block = at::sparse_csr::getBlockSize(like);
  const Tensor result =
      coo.to_sparse(like.layout(), block ? at::OptionalIntArrayRef(*block) : std::nullopt);
  const at::ScalarType type = at::sparse_csr::getIndexDtype(like);
  const auto [compressed, plain] = getCompressedPlainIndices(result);
  return at::_sparse_compressed_tensor_unsafe(compressed.to(type), plain.to(type), result.values(),
                                              result.sizes(), result.options());
}

Tensor with_values(const Tensor& like, const Tensor& values) {
  if (like.is_sparse())
    return make_coo(like._indices().clone(), values, like.sizes(), like.is_coalesced());
  const auto [compressed, plain] = getCompressedPlainIndices(like);
  return at::_sparse_compressed_tensor_unsafe(compressed.clone(), plain.clone(), values,
                                              like.sizes(), values.options().layout(like.layout()));
}

Tensor& assign(Tensor& out, const Tensor& result) {
  TORCH_CHECK(out.layout() == result.layout() && out.device() == result.device(),
              "Expected out tensor to be ", result.layout(), " on ", result.device(), ", but got ",
              out.layout(), " on ", out.device());
  const at::ScalarType type = out.scalar_type();
  TORCH_CHECK(at::canCast(result.scalar_type(), type), "Can't convert result type ",
              result.scalar_type(), " to output ", type);
  if (is_dense(out)) {
    at::native::resize_output(out, result.sizes());
    return out.copy_(result);
  }
  if (out.is_sparse()) {
    at::sparse::get_sparse_impl(out)->raw_resize_(result.sparse_dim(), result.dense_dim(),
                                                  result.sizes());
    at::sparse::alias_into_sparse(out, result._indices(), result._values().to(type));
    return out._coalesced_(result.is_coalesced());
  }
  const auto [compressed, plain] = getCompressedPlainIndices(result);
  at::sparse_csr::get_sparse_csr_impl(out)->set_member_tensors(
      compressed, plain, result.values().to(type), result.sizes());
  return out;
}

Tensor widened(const Tensor& x) {
  return at::isReducedFloatingType(x.scalar_type()) ? x.to(at::kFloat) : x;
}

Tensor per_entry(const Tensor& vector, const Tensor& values) {
  at::DimVector sizes(values.dim(), 1);
  sizes[0] = vector.size(0);
  return vector.reshape(sizes);
}

c10::List<Maybe> coordinates(const Tensor& indices) {
  c10::List<Maybe> lines;
  for (const Tensor& line : indices.unbind(0)) lines.push_back(line);
  return lines;
}

Tensor without_axes(const Tensor& indices, at::IntArrayRef axes) {
  std::vector<Tensor> kept{indices.slice(0, 0, 0)};
  for (int64_t axis = 0; axis < indices.size(0); ++axis) {
    if (std::ranges::count(axes, axis) == 0) kept.push_back(indices.narrow(0, axis, 1));
  }
  return at::cat(kept);
}

Tensor distinct_ranks(const Tensor& indices, const Tensor& of) {
  return call_own("torch_tpu::distinct_ranks", {indices, fit_32_bits(of)})[0].toTensor();
}

Tensor sum_duplicates(const Tensor& indices, const Tensor& values, const Tensor& of) {
  return call_own("torch_tpu::sum_duplicates", {indices, values, fit_32_bits(of)})[0].toTensor();
}

std::pair<Tensor, Tensor> look_up(const Tensor& coo, const Tensor& indices) {
  const int64_t stored = coo._nnz();
  const Tensor ranks = distinct_ranks(at::cat({coo._indices(), indices}, 1), coo);
  const auto collect = [&](const Tensor& values) {
    at::DimVector sizes(values.sizes());
    sizes[0] = ranks.size(0);
    return values.new_zeros(sizes)
        .index_add_(0, ranks.slice(0, 0, stored), values)
        .index_select(0, ranks.slice(0, stored));
  };
  return {collect(coo._values()), collect(ranks.new_ones({stored}, at::kInt))};
}

Tensor elements_for(const Tensor& coo, const Tensor& dense) {
  // What is broadcast, such as a factor for each row, must not grow to the whole shape.
  Tensor source = dense;
  while (source.dim() < coo.dim()) source = source.unsqueeze(0);
  c10::List<Maybe> lines;
  for (int64_t axis = 0; axis < coo.sparse_dim(); ++axis) {
    const auto at = static_cast<int64_t>(lines.size());
    if (source.size(at) == 1 || (source.stride(at) == 0 && source.size(at) > 0)) {
      source = source.select(at, 0);
    } else {
      lines.push_back(coo._indices()[axis]);
    }
  }
  return lines.empty() ? source.unsqueeze(0) : source.index(lines);
}

std::pair<Tensor, Tensor> equal_pairs(const Tensor& left, const Tensor& right) {
  const auto [sorted, order] = right.sort(/*stable=*/std::optional(true), 0, /*descending=*/false);
  const Tensor first = at::searchsorted(sorted, left.contiguous());
  const Tensor counts = at::searchsorted(sorted, left.contiguous(), false, true).sub(first);
  const Tensor lefts = at::repeat_interleave(counts);
  const Tensor shifts = first.sub(counts.cumsum(0).sub(counts)).index_select(0, lefts);
  return {lefts, order.index_select(0, at::arange(lefts.size(0), lefts.options()).add(shifts))};
}

}  // namespace torch_tpu::device::sparse
