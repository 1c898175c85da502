// Ops whose result's shape depends on values. They read a count, and go on on the device.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/nonzero_static.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include "device/bridge.h"
#include "device/dispatch/registration.h"
#include "device/kernels/composing.h"
#include "execution/mask_counts.h"

namespace torch_tpu::device {
namespace {

using Triple = std::tuple<Tensor, Tensor, Tensor>;

at::Tensor nonzero_positions(const at::Tensor& self) {
  const at::Tensor mask = self.to(at::kBool);
  const int64_t count = translated([&] {
    return execution::count_once(view_of(self), [&] { return mask.sum().item<int64_t>(); });
  });
  const at::Tensor positions = at::nonzero_static(mask, count);
  return positions.t().contiguous().t();  // PyTorch's is column-major
}

at::Tensor masked_select(const at::Tensor& self, const at::Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_select: expected BoolTensor for mask");
  const auto [values, chosen] = at::expand_outplace(self, mask);
  return values->flatten().index_select(0, nonzero_positions(chosen->flatten()).squeeze(1));
}

bool equal(const at::Tensor& self, const at::Tensor& other) {
  TORCH_CHECK(self.device() == other.device(),
              "Cannot compare two tensors on different devices. Got: ", self.device(), " and ",
              other.device());
  return self.sizes() == other.sizes() && self.eq(other).all().item<bool>();
}

// The smallest of `values`, and `other`, in one read.
std::pair<int64_t, int64_t> least_and(const Tensor& values, const Tensor& other) {
  const Tensor both = at::stack({values.min().to(at::kLong), other.to(at::kLong)}).cpu();
  return {both[0].item<int64_t>(), both[1].item<int64_t>()};
}

Tensor repeat_interleave(const Tensor& repeats, std::optional<int64_t> size) {
  TORCH_CHECK(repeats.dim() == 1, "repeat_interleave only accept 1D vector as repeat");
  TORCH_CHECK(repeats.scalar_type() == at::kLong || repeats.scalar_type() == at::kInt,
              "repeats has to be Long or Int tensor");
  if (repeats.numel() == 0) return repeats.clone();
  const Tensor ends = repeats.cumsum(0);
  if (size) {
    check_later(repeats.ge(0), "repeats can not be negative");
    check_later(ends[-1].eq(*size), "allocated size does not match required size");
  } else {
    const auto [least, total] = least_and(repeats, ends[-1]);
    TORCH_CHECK(least >= 0, "repeats can not be negative");
    size = total;
  }
  return at::searchsorted(ends, at::arange(*size, ends.options()),
                          repeats.scalar_type() == at::kInt, /*right=*/true);
}

Tensor bincount(const Tensor& self, const std::optional<Tensor>& weights, int64_t fewest) {
  TORCH_CHECK(fewest >= 0, "minlength should be >= 0");
  TORCH_CHECK_NOT_IMPLEMENTED(at::isIntegralType(self.scalar_type(), false),
                              "bincount is not implemented for ", self.scalar_type());
  if (self.dim() == 1 && self.numel() == 0) return self.new_zeros({fewest}, at::kLong);
  const auto [least, most] = least_and(self, self.max());
  TORCH_CHECK(self.dim() == 1 && least >= 0,
              "bincount only supports 1-d non-negative integral inputs.");
  Tensor terms = self.new_ones(self.sizes(), at::kLong);
  if (weights && weights->defined()) {
    TORCH_CHECK(weights->sizes() == self.sizes(),
                "weights should be 1-d and have the same length as input");
    terms = weights->scalar_type() == at::kFloat ? *weights : weights->to(at::kDouble);
  }
  return terms.new_zeros({std::max(most + 1, fewest)}).index_add_(0, self.to(at::kLong), terms);
}

// The runs of equal slices along `dim`: one slice of each, each slice's run, and their lengths.
Triple runs(const Tensor& x, int64_t dim) {
  const int64_t length = x.size(dim);
  if (length == 0) return {x.clone(), x.new_empty({0}, at::kLong), x.new_empty({0}, at::kLong)};
  const Tensor lines = x.movedim(dim, 0).reshape({length, x.numel() / length});
  const Tensor begins =
      at::cat({x.new_ones({1}, at::kBool), lines.slice(0, 1).ne(lines.slice(0, 0, -1)).any(1)});
  const Tensor starts = nonzero_positions(begins).squeeze(1);
  return {x.movedim(dim, 0).index_select(0, starts).movedim(0, dim), begins.cumsum(0).sub(1),
          at::cat({starts.slice(0, 1), starts.new_full({1}, length)}).sub(starts)};
}

Tensor if_wanted(bool wanted, const Tensor& result) {
  return wanted ? result : result.new_empty({0});
}

Triple unique_runs_along(const Tensor& self, int64_t dim, bool /*with_inverse*/,
                         bool /*with_counts*/) {
  const auto empty_axes = std::ranges::count(self.sizes(), 0);
  TORCH_CHECK(empty_axes == (self.size(dim) == 0 ? 1 : 0),
              "unique cannot be applied where another dimension than dim has size 0");
  return runs(self, dim);
}

Triple unique_consecutive(const Tensor& self, bool with_inverse, bool with_counts,
                          std::optional<int64_t> dim) {
  if (dim && !(self.dim() == 1 && *dim == 0)) return unique_runs_along(self, *dim, true, true);
  const auto [values, inverse, counts] = runs(self.flatten(), 0);
  return {values, if_wanted(with_inverse, inverse.view(self.sizes())),
          if_wanted(with_counts, counts)};
}

Triple unique_with_counts(const Tensor& self, bool /*sorted*/, bool with_inverse,
                          bool with_counts) {
  const auto [sorted, order] = self.flatten().sort();
  const auto [values, run, counts] = runs(sorted, 0);
  return {values,
          if_wanted(with_inverse || with_counts, run.scatter(0, order, run).view(self.sizes())),
          if_wanted(with_counts, counts)};
}

Triple unique_along(const Tensor& self, int64_t dim, bool /*sorted*/, bool with_inverse,
                    bool with_counts) {
  if (self.numel() == 0) return unique_runs_along(self, dim, with_inverse, with_counts);
  const Tensor rows = self.movedim(dim, 0).reshape({self.size(dim), -1});
  const Tensor order = call_own("torch_tpu::row_order", {rows})[0].toTensor();
  const auto [values, run, counts] = runs(self.index_select(dim, order), dim);
  return {values, run.scatter(0, order, run), counts};
}

std::tuple<Tensor, Tensor> unique(const Tensor& self, bool sorted, bool with_inverse) {
  const auto [values, inverse, counts] = unique_with_counts(self, sorted, with_inverse, false);
  return {values, inverse};
}

Tensor multinomial(const Tensor& self, int64_t count, bool replacement,
                   std::optional<at::Generator> generator) {
  TORCH_CHECK(self.dim() == 1 || self.dim() == 2, "prob_dist must be 1 or 2 dim");
  TORCH_CHECK(
      self.is_floating_point(),
      "multinomial only supports floating-point dtypes for input, got: ", self.scalar_type());
  TORCH_CHECK(count > 0, "cannot sample n_sample <= 0 samples");
  TORCH_CHECK(replacement || count <= self.size(-1),
              "cannot sample n_sample > prob_dist.size(-1) samples without replacement");
  const Tensor weights = self.to(at::promoteTypes(self.scalar_type(), at::kFloat));
  check_later(weights.isfinite().logical_and(weights.ge(0)),
              "probability tensor contains either `inf`, `nan` or element < 0");
  check_later(weights.sum(-1).gt(0),
              "invalid multinomial distribution (sum of probabilities <= 0)");
  if (!replacement || count == 1) {
    // A race of exponential clocks: the first to ring are the draws.
    const Tensor speeds =
        weights.div(weights.new_empty(weights.sizes()).exponential_(1, std::move(generator)));
    return count == 1 ? speeds.argmax(-1, true) : std::get<1>(speeds.topk(count));
  }
  // A tree of sums need not rise steadily. This does, and not at all where the weight is 0.
  const Tensor ends = std::get<0>(weights.cumsum(-1).masked_fill(weights.eq(0), 0).cummax(-1));
  std::vector<int64_t> sizes = self.sizes().vec();
  sizes.back() = count;
  const Tensor shares = weights.new_empty(sizes).uniform_(0, 1, std::move(generator)).neg().add(1);
  return at::searchsorted(ends, shares.mul(ends.slice(-1, -1)));
}

}  // namespace

void register_counting_kernels(torch::Library& aten, torch::Library& own) {
  own.def("row_order(Tensor rows) -> Tensor");
  own.def("weighted_quantile(Tensor scores, Tensor weights, Tensor mass) -> Tensor");
  own.def("unsuppressed(Tensor boxes, Scalar threshold) -> Tensor");
  aten.impl("nonzero", TORCH_FN(nonzero_positions));
  derive_out_form(aten, "nonzero.out");
  aten.impl("masked_select", TORCH_FN(masked_select));
  derive_out_form(aten, "masked_select.out");
  aten.impl("equal", TORCH_FN(equal));
  aten.impl("repeat_interleave.Tensor", TORCH_FN(repeat_interleave));
  aten.impl("bincount", TORCH_FN(bincount));
  aten.impl("unique_consecutive", TORCH_FN(unique_consecutive));
  aten.impl("unique_dim_consecutive", TORCH_FN(unique_runs_along));
  aten.impl("unique_dim", TORCH_FN(unique_along));
  aten.impl("_unique", TORCH_FN(unique));
  aten.impl("_unique2", TORCH_FN(unique_with_counts));
  aten.impl("multinomial", TORCH_FN(multinomial));
  derive_out_form(aten, "multinomial.out");
}

}  // namespace torch_tpu::device
