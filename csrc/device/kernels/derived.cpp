// Ops that are another op in a different form.
#include <ATen/ops/_cdist_backward.h>
#include <ATen/ops/_cdist_forward.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/_scaled_mm_v2_ops.h>
#include <ATen/ops/pixel_shuffle_native.h>
#include <ATen/ops/pixel_unshuffle_native.h>
#include <ATen/ops/triu_indices.h>
#include <torch/library.h>

#include "device/dispatch/registration.h"
#include "device/kernels/composing.h"

namespace torch_tpu::device {
namespace {

// Where each pair of rows lies in the flattened matrix of all distances.
Tensor pair_places(const Tensor& rows) {
  const Tensor pairs = at::triu_indices(rows.size(0), rows.size(0), 1, at::kLong);
  return pairs[0].mul(rows.size(0)).add(pairs[1]).to(rows.device(), at::kInt);
}

Tensor pdist(const Tensor& rows, double order) {
  return at::_cdist_forward(rows, rows, order, std::nullopt)
      .flatten()
      .index_select(0, pair_places(rows));
}

Tensor pdist_backward(const Tensor& grad, const Tensor& rows, double order,
                      const Tensor& distances) {
  const int64_t size = rows.size(0);
  const Tensor places = pair_places(rows);
  const auto symmetric = [&](const Tensor& pairs) {
    const Tensor upper = pairs.new_zeros({size * size}).index_add_(0, places, pairs);
    return upper.view({size, size}).add(upper.view({size, size}).t());
  };
  return at::_cdist_backward(symmetric(grad), rows, rows, order, symmetric(distances));
}

template <auto kRearrange>
Tensor in_same_format(const Tensor& self, int64_t factor) {
  return kRearrange(self, factor).contiguous(self.suggest_memory_format());
}

Tensor& conjugate_in_place(Tensor& self) { return self.copy_(self.conj_physical()); }

Tensor& bernoulli_out(const Tensor& odds, std::optional<at::Generator> generator, Tensor& out) {
  out.resize_(odds.sizes()).bernoulli_(odds, std::move(generator));
  return out;
}

// torch.nn.functional.scaled_mm. The type of its lists changed in torch 2.14.
using Scales = c10::guts::typelist::element_t<
    2, c10::guts::function_traits<at::_ops::_scaled_mm_v2::schema>::parameter_types>;
Tensor scaled_mm(const Tensor& a, const Tensor& b, Scales scale_a, at::IntArrayRef recipe_a,
                 at::IntArrayRef /*swizzle_a*/, Scales scale_b, at::IntArrayRef recipe_b,
                 at::IntArrayRef /*swizzle_b*/, const std::optional<Tensor>& bias,
                 std::optional<at::ScalarType> dtype, at::IntArrayRef contracted, bool fast) {
  constexpr int64_t kRowWise = 1;
  TORCH_CHECK_NOT_IMPLEMENTED(
      scale_a.size() == 1 && scale_b.size() == 1 && recipe_a.size() == 1 && recipe_b.size() == 1 &&
          recipe_a[0] <= kRowWise && recipe_b[0] <= kRowWise &&
          (contracted.empty() || contracted == at::IntArrayRef({1, 0})),
      "scaled_mm on the tpu device takes one scale for each matrix, or for each row");
  return at::_scaled_mm(a, b, *scale_a.begin(), *scale_b.begin(), bias, std::nullopt, dtype, fast);
}

}  // namespace

void register_derived_kernels(torch::Library& aten) {
  aten.impl("_pdist_forward", TORCH_FN(pdist));
  aten.impl("_pdist_backward", TORCH_FN(pdist_backward));
  aten.impl("pixel_shuffle", TORCH_FN(in_same_format<at::native::math_pixel_shuffle>));
  aten.impl("pixel_unshuffle", TORCH_FN(in_same_format<at::native::math_pixel_unshuffle>));
  aten.impl("conj_physical_", TORCH_FN(conjugate_in_place));
  aten.impl("bernoulli.out", TORCH_FN(bernoulli_out));
  aten.impl("_scaled_mm_v2", TORCH_FN(scaled_mm));
  for (const char* name :
       {"_scaled_mm_v2.out", "_addmm_activation.out", "adaptive_avg_pool2d.out",
        "adaptive_avg_pool3d.out", "conj_physical.out", "mvlgamma.out", "narrow_copy.out"}) {
    derive_out_form(aten, name);
  }
}

}  // namespace torch_tpu::device
