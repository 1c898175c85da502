// Histograms of any number of dimensions, by a search among their bins' edges.
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/searchsorted.h>
#include <torch/library.h>

#include <cmath>

#include "device/dispatch/registration.h"
#include "device/kernels/composing.h"

namespace torch_tpu::device {
namespace {

using Range = std::optional<at::ArrayRef<double>>;

// [point, coordinate]
Tensor points_of(const Tensor& self, size_t dimensions) {
  TORCH_CHECK(self.dim() >= 2,
              "torch.histogramdd: input tensor should have at least 2 dimensions, but got ",
              self.dim());
  TORCH_CHECK(std::cmp_equal(self.size(-1), dimensions), "torch.histogramdd: expected ",
              self.size(-1), " sequences of bin edges, but got ", dimensions);
  TORCH_CHECK_NOT_IMPLEMENTED(self.is_floating_point(), "histograms are not implemented for ",
                              self.scalar_type());
  return self.flatten(0, -2);
}

std::vector<Tensor> bin_edges(const Tensor& self, at::IntArrayRef bins, Range range,
                              const Maybe& /*weight*/, bool /*density*/) {
  const Tensor points = points_of(self, bins.size());
  TORCH_CHECK(!range || range->size() == 2 * bins.size(), "torch.histogramdd: for a ", bins.size(),
              "-dimensional histogram range should have ", 2 * bins.size(), " elements");
  std::vector<Tensor> edges;
  for (int64_t i = 0; i < std::ssize(bins); ++i) {
    TORCH_CHECK(bins[i] > 0, "torch.histogram(): bins must be > 0, but got ", bins[i]);
    const double first = range ? (*range)[2 * i] : 0;
    const double last = range ? (*range)[(2 * i) + 1] : 1;
    TORCH_CHECK(std::isfinite(first) && std::isfinite(last) && first <= last,
                "torch.histogramdd: the range [", first, ", ", last, "] is not finite and rising");
    Tensor low = at::scalar_tensor(first, self.options());
    Tensor high = at::scalar_tensor(last, self.options());
    if (!range && points.numel() > 0) {
      std::tie(low, high) = points.select(1, i).aminmax();
      check_later(low.isfinite().logical_and(high.isfinite()), "a histogram's range is not finite");
    }
    const Tensor margin = low.eq(high).to(self.scalar_type()).mul(0.5);
    edges.push_back(self.new_empty({bins[i] + 1}));
    call_own("torch_tpu::linspace_", {edges.back(), low.sub(margin), high.add(margin), {}});
  }
  return edges;
}

Tensor from_edges(const Tensor& self, at::TensorList edges, const Maybe& weight, bool density) {
  const Tensor points = points_of(self, edges.size());
  Tensor weights = self.new_ones({points.size(0)});
  if (const Tensor* own = given(weight)) {
    TORCH_CHECK(own->scalar_type() == self.scalar_type() && own->numel() == points.size(0) &&
                    (own->dim() == 0 || own->sizes() == self.sizes().slice(0, self.dim() - 1)),
                "torch.histogramdd: expected a weight of the input's dtype for each point");
    weights = own->flatten();
  }
  Tensor bin = self.new_zeros({points.size(0)}, at::kInt);
  Tensor volumes = self.new_ones({});
  for (int64_t i = 0; i < std::ssize(edges); ++i) {
    const Tensor& line = edges[i];
    TORCH_CHECK(line.scalar_type() == self.scalar_type() && line.dim() == 1 && line.numel() > 1,
                "torch.histogramdd: expected a vector of at least 2 edges, of the input's dtype");
    const Tensor x = points.select(1, i);
    weights = weights.where(x.ge(line[0]).logical_and(x.le(line[-1])), 0);
    bin = bin.mul(line.numel() - 1).add(at::searchsorted(line.slice(0, 1, -1), x, true, true));
    volumes = volumes.unsqueeze(-1).mul(line.diff());
  }
  const Tensor counts =
      self.new_zeros({volumes.numel()}).index_add_(0, bin, weights).view(volumes.sizes());
  return density ? counts.div(counts.sum()).div(volumes) : counts;
}

Tensor from_counts(const Tensor& self, at::IntArrayRef bins, Range range, const Maybe& weight,
                   bool density) {
  return from_edges(self, bin_edges(self, bins, range, weight, density), weight, density);
}

std::tuple<Tensor, Tensor> edged_histogram(const Tensor& self, const Tensor& edges,
                                           const Maybe& weight, bool density) {
  const Tensor* own = given(weight);
  return {from_edges(self.reshape({self.numel(), 1}), edges,
                     own == nullptr ? Tensor() : own->flatten(), density),
          edges.clone()};
}

std::tuple<Tensor, Tensor> even_histogram(const Tensor& self, int64_t bins, Range range,
                                          const Maybe& weight, bool density) {
  const Tensor edges = bin_edges(self.reshape({self.numel(), 1}), bins, range, weight, density)[0];
  return edged_histogram(self, edges, weight, density);
}

}  // namespace

void register_histogram_kernels(torch::Library& aten) {
  aten.impl("_histogramdd_bin_edges", TORCH_FN(bin_edges));
  aten.impl("_histogramdd_from_bin_tensors", TORCH_FN(from_edges));
  aten.impl("_histogramdd_from_bin_cts", TORCH_FN(from_counts));
  aten.impl("histogram.bins_tensor", TORCH_FN(edged_histogram));
  aten.impl("histogram.bin_ct", TORCH_FN(even_histogram));
  derive_out_form(aten, "histogram.bins_tensor_out", "bins_tensor");
  derive_out_form(aten, "histogram.bin_ct_out", "bin_ct");
}

}  // namespace torch_tpu::device
