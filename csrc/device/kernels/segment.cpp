// Reductions of consecutive segments along an axis, as scatters.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>
#include <torch/library.h>

#include <limits>

#include "device/dispatch/registration.h"
#include "device/kernels/composing.h"

namespace torch_tpu::device {
namespace {

class Segments {
 public:
  Segments(const Tensor& data, const Maybe& lengths, const Maybe& offsets, int64_t axis)
      : axis_(at::maybe_wrap_dim(axis, data.dim())), sizes_(data.sizes().vec()) {
    TORCH_CHECK_NOT_IMPLEMENTED(data.is_floating_point(), "segment_reduce is not implemented for ",
                                data.scalar_type());
    const Tensor* bounds = given(offsets) != nullptr ? given(offsets) : given(lengths);
    TORCH_CHECK(bounds != nullptr, "segment_reduce(): Either lengths or offsets must be defined.");
    TORCH_CHECK(axis_ == bounds->dim() - 1 &&
                    bounds->sizes().slice(0, axis_) == data.sizes().slice(0, axis_),
                "segment_reduce(): expected lengths or offsets with the data's sizes up to axis");
    const Tensor edges = given(offsets) != nullptr
                             ? bounds->to(at::kLong)
                             : at::cat({bounds->sum(-1, true).mul(0), bounds->cumsum(-1)}, -1);
    sizes_[axis_] = edges.size(-1) + 1;
    const Tensor places = at::arange(data.size(axis_), edges.options());
    index_ = at::searchsorted(edges, places.expand(data.sizes().slice(0, axis_ + 1)), false, true);
    while (index_.dim() < data.dim()) index_ = index_.unsqueeze(-1);
    index_ = index_.expand(data.sizes());
  }

  // There is one more segment at each end, for the elements that are in none.
  Tensor reduce(const Tensor& data, std::string_view how, const at::Scalar& start) const {
    return data.new_full(sizes_, start)
        .scatter_reduce(axis_, index_, data, how)
        .slice(axis_, 1, -1);
  }
  Tensor count(const Tensor& mask) const { return reduce(mask.to(at::kInt), "sum", 0); }
  Tensor sizes() const { return count(index_.new_ones(index_.sizes(), at::kBool)); }

  Tensor spread(const Tensor& each) const {
    const Tensor whole = each.new_zeros(sizes_);
    whole.slice(axis_, 1, -1).copy_(each);
    return whole.gather(axis_, index_);
  }

 private:
  int64_t axis_;
  std::vector<int64_t> sizes_;
  Tensor index_;
};

std::string_view scatter_name(std::string_view how) {
  if (how == "max" || how == "amax") return "amax";
  if (how == "min" || how == "amin") return "amin";
  TORCH_CHECK(how == "sum" || how == "mean" || how == "prod",
              "reduce argument must be either sum, prod, mean, amax or amin, got ", how);
  return how == "prod" ? "prod" : "sum";
}

Tensor segment_reduce(const Tensor& data, c10::string_view how, const Maybe& lengths,
                      const Maybe& indices, const Maybe& offsets, int64_t axis, bool unsafe,
                      const std::optional<at::Scalar>& initial) {
  TORCH_CHECK(given(indices) == nullptr,
              "segment_reduce(): indices based reduction is not supported yet.");
  const Segments segments(data, lengths, offsets, axis);
  if (const Tensor* own = given(lengths); own != nullptr && given(offsets) == nullptr && !unsafe) {
    check_later(own->ge(0), "lengths contains negative value!");
    check_later(own->sum(-1).eq(data.size(axis)),
                "Expected all rows of lengths along axis to sum to the data's size");
  }
  const std::string_view name = scatter_name(how);
  double identity = name == "prod" ? 1 : 0;
  if (name == "amax") identity = -std::numeric_limits<double>::infinity();
  if (name == "amin") identity = std::numeric_limits<double>::infinity();
  const Tensor total = segments.reduce(data, name, initial.value_or(identity));
  if (how != "mean") return total.clone(at::MemoryFormat::Contiguous);
  return total.div(initial ? segments.sizes().clamp_min(1) : segments.sizes());
}

Tensor segment_reduce_backward(const Tensor& grad, const Tensor& output, const Tensor& data,
                               c10::string_view how, const Maybe& lengths, const Maybe& offsets,
                               int64_t axis, const std::optional<at::Scalar>& initial) {
  const Segments segments(data, lengths, offsets, axis);
  const std::string_view name = scatter_name(how);
  if (name == "sum") return segments.spread(how == "mean" ? grad.div(segments.sizes()) : grad);
  if (name == "prod") {
    // An element that cannot be divided out gets the product of the others.
    const Tensor odd = data.eq(0).logical_or(data.isnan());
    const Tensor rest = segments.reduce(data.masked_fill(odd, 1), name, initial.value_or(1));
    const Tensor others_are_nan = segments.spread(segments.count(data.isnan())).gt(data.isnan());
    const Tensor others_are_zero = segments.spread(segments.count(data.eq(0))).gt(data.eq(0));
    return segments.spread(grad.mul(rest))
        .div(data.masked_fill(odd, 1))
        .masked_fill(others_are_zero, 0)
        .masked_fill(others_are_nan, std::numeric_limits<double>::quiet_NaN());
  }
  // As on the CPU and CUDA, only a positive gradient is shared among equal extremes.
  const Tensor chosen = data.eq(segments.spread(output)).logical_or(data.isnan());
  return segments.spread(grad.div(segments.count(chosen)).where(grad.gt(0), grad)).where(chosen, 0);
}

}  // namespace

void register_segment_kernels(torch::Library& aten) {
  aten.impl("segment_reduce", TORCH_FN(segment_reduce));
  aten.impl("_segment_reduce_backward", TORCH_FN(segment_reduce_backward));
}

}  // namespace torch_tpu::device
