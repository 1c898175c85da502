#include "distributed/sparse_sums.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>

#include <bit>

#include "device/sparse/entries.h"

namespace torch_tpu::distributed {

void sum_sparse(const Group& group, int64_t ranks, at::Tensor& x, const c10d::ReduceOp& op) {
  TORCH_CHECK_VALUE(op == c10d::ReduceOp::SUM, "all_reduce of a sparse tensor takes only SUM");
  const at::Tensor counts =
      group.all_gather(at::full({1}, x._nnz(), at::dtype(at::kLong))).contiguous();
  // A power of two, since a collective is compiled for its exact size.
  const auto room = static_cast<int64_t>(std::bit_ceil<uint64_t>(counts.max().item<int64_t>()));
  const auto gathered = [&](const at::Tensor& own) {
    at::DimVector sizes(own.sizes());
    sizes[0] = room - own.size(0);
    const at::Tensor all = group.all_gather(at::cat({own, own.new_zeros(sizes)}));
    std::vector<at::Tensor> parts;
    parts.reserve(ranks);
    for (int64_t rank = 0; rank < ranks; ++rank)
      parts.push_back(all.narrow(0, rank * room, counts[rank].item<int64_t>()));
    return at::cat(parts);
  };
  const at::Tensor indices = gathered(x._indices().t()).t().contiguous();
  device::sparse::assign(
      x, device::sparse::make_coo(indices, gathered(x._values()), x.sizes(), false));
}

}  // namespace torch_tpu::distributed
