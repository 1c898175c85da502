// A sparse tensor is PyTorch's own object around dense tensors on the device. Its kernels work on
// its entries in COO form, and read a count only where the result's number of entries needs it.
#pragma once

#include "device/kernels/composing.h"

namespace torch_tpu::device::sparse {

/// The dispatcher's libraries for dense, COO and compressed tensors, and for our own ops.
struct Libraries {
  torch::Library &dense, &coo, &compressed, &own;
};

void register_arithmetic(const Libraries& libraries);
void register_products(const Libraries& libraries);
void register_reductions(const Libraries& libraries);
void register_selections(const Libraries& libraries);

inline bool is_dense(const Tensor& x) { return x.layout() == at::kStrided; }

Tensor make_coo(const Tensor& indices, const Tensor& values, at::IntArrayRef sizes, bool coalesced);
Tensor as_coo(const Tensor& sparse);
/// A COO tensor in the layout, block size and index type of `like`.
Tensor in_layout_of(const Tensor& like, const Tensor& coo);
/// A tensor of any sparse layout with the indices of `like`.
Tensor with_values(const Tensor& like, const Tensor& values);
/// Gives `out` the value of `result`, which has its layout.
Tensor& assign(Tensor& out, const Tensor& result);

/// float32 for narrower floats.
Tensor widened(const Tensor& x);
/// A vector with an element for each entry, shaped to broadcast against their `values`.
Tensor per_entry(const Tensor& vector, const Tensor& values);
/// One index tensor for each sparse axis.
c10::List<Maybe> coordinates(const Tensor& indices);
/// The rows of `indices` but for `axes`.
Tensor without_axes(const Tensor& indices, at::IntArrayRef axes);

/// Each column's place among the distinct columns of `indices`, which index a tensor like `of`.
Tensor distinct_ranks(const Tensor& indices, const Tensor& of);
/// For each entry, the widened sum of the `values` that have its index.
Tensor sum_duplicates(const Tensor& indices, const Tensor& values, const Tensor& of);
/// The sum of the entries of `coo` at each of `indices`, and how many there are.
std::pair<Tensor, Tensor> look_up(const Tensor& coo, const Tensor& indices);
/// The elements of `dense` that broadcast to the entries of `coo`. Its own axes of size 1 stay so.
Tensor elements_for(const Tensor& coo, const Tensor& dense);
/// All pairs of places at which two vectors are equal, in the order of the left one.
std::pair<Tensor, Tensor> equal_pairs(const Tensor& left, const Tensor& right);

}  // namespace torch_tpu::device::sparse
