// Which attention the device takes whole, and the fast paths of torch.nn's transformer layers.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_transformer_encoder_layer_fwd_native.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <torch/library.h>

#include "device/dispatch/registration.h"

namespace torch_tpu::device {
namespace {

using at::Tensor;

// The fused op has no rule for vmap or for forward mode.
bool transformed(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers{c10::DispatchKey::FuncTorchBatched,
                                          c10::DispatchKey::FuncTorchGradWrapper};
  return tensor.key_set().has_any(kWrappers) || tensor._fw_grad(0).defined();
}

// It stands in for each of CUDA's fused kernels that `sdpa_kernel` may list.
bool may_fuse() {
  const at::Context& context = at::globalContext();
  return context.userEnabledOverrideableSDP() || context.userEnabledFlashSDP() ||
         context.userEnabledMemEfficientSDP() || context.userEnabledCuDNNSDP();
}

// What the lowering does not take goes to PyTorch's composition of matmuls and a softmax.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double /*dropout*/, bool causal,
                         std::optional<double> /*scale*/, bool grouped) {
  bool whole = may_fuse() && query.is_floating_point() && !(mask && transformed(*mask));
  for (const at::Tensor* tensor : {&query, &key, &value}) {
    whole = whole && tensor->dim() == 4 && !tensor->is_nested() && tensor->sym_numel() > 0 &&
            tensor->sym_size(0) == query.sym_size(0) && !transformed(*tensor);
  }
  whole =
      whole && key.sym_size(1) == value.sym_size(1) && key.sym_size(2) == value.sym_size(2) &&
      key.sym_size(3) == query.sym_size(3) &&
      (grouped ? query.sym_size(1) % key.sym_size(1) == 0 : query.sym_size(1) == key.sym_size(1)) &&
      (!mask || (!causal && mask->dim() <= 4));
  return static_cast<int64_t>(whole ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

// The axes before the heads, to which all three broadcast. None if PyTorch is to judge the shapes.
std::optional<c10::SymDimVector> common_batch(const std::array<Tensor, 3>& inputs,
                                              const std::optional<Tensor>& mask, bool grouped) {
  int64_t rank = 0;
  for (const Tensor& x : inputs) {
    if (x.dim() < (grouped ? 3 : 2) || x.is_nested() || transformed(x) || x.sym_numel() == 0)
      return std::nullopt;
    rank = std::max(rank, x.dim());
  }
  if (mask && mask->dim() > rank) return std::nullopt;
  c10::SymDimVector batch;
  for (const Tensor& x : inputs)
    batch = at::infer_size_symdimvector(batch, x.sym_sizes().slice(0, x.dim() - (grouped ? 3 : 2)));
  return batch;
}

// Gives the fused op its four axes, whatever the inputs have.
Tensor attention_of_any_rank(const Tensor& query, const Tensor& key, const Tensor& value,
                             const std::optional<Tensor>& given, double dropout, bool causal,
                             std::optional<double> scale, bool grouped) {
  std::array inputs{query, key, value};
  std::optional<Tensor> mask = given && given->defined() ? given : std::nullopt;
  const auto attend = [&] {
    return at::native::scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], mask, dropout,
                                                    causal, scale, grouped);
  };
  const auto fused = static_cast<int64_t>(at::SDPBackend::overrideable);
  if (!may_fuse() ||
      choose_attention(query, key, value, mask, dropout, causal, scale, grouped) == fused)
    return attend();
  const std::optional<c10::SymDimVector> leading = common_batch(inputs, mask, grouped);
  if (!leading) return attend();

  // Without groups the heads broadcast too, and are the last of the leading axes.
  c10::SymDimVector batch = *leading;
  const c10::SymInt heads = grouped || batch.empty() ? 1 : batch.pop_back_val();
  const auto with_four_axes = [&](Tensor x, bool keeps_heads) {
    while (x.dim() < 3) x = x.unsqueeze(0);
    const c10::SymDimVector own{keeps_heads ? x.sym_size(-3) : heads, x.sym_size(-2),
                                x.sym_size(-1)};
    c10::SymDimVector sizes = batch;
    sizes.append(own);
    return x.expand_symint(sizes).reshape_symint({-1, own[0], own[1], own[2]});
  };
  for (Tensor& x : inputs) x = with_four_axes(x, grouped);
  if (mask && mask->dim() > 3) mask = with_four_axes(*mask, true);
  const Tensor output = attend();
  c10::SymDimVector sizes = *leading;
  const c10::SymIntArrayRef own = output.sym_sizes().slice(grouped ? 1 : 2);
  sizes.append(own.begin(), own.end());
  return output.reshape_symint(sizes);
}

std::tuple<Tensor, Tensor> multi_head_attention(const Tensor& query, const Tensor& key,
                                                const Tensor& value, int64_t width, int64_t heads,
                                                const Tensor& in_weight, const Tensor& in_bias,
                                                const Tensor& out_weight, const Tensor& out_bias,
                                                const std::optional<Tensor>& mask,
                                                bool with_weights, bool average_weights,
                                                std::optional<int64_t> mask_type) {
  TORCH_CHECK(query.dim() == 3 && heads > 0 && width % heads == 0,
              "expected a 3-D query, and heads that divide its width");
  const auto project = [&](const Tensor& x, int64_t i) {
    const Tensor y =
        at::linear(x, in_weight.narrow(0, i * width, width), in_bias.narrow(0, i * width, width));
    return y.unflatten(2, {heads, width / heads}).transpose(1, 2);
  };
  const auto join = [&](const Tensor& y) {
    return at::linear(y.transpose(1, 2).flatten(2), out_weight, out_bias);
  };
  const Tensor q = project(query, 0);
  const Tensor k = project(key, 1);
  const Tensor v = project(value, 2);
  std::optional<Tensor> visible;
  if (mask && mask->defined()) {
    constexpr int64_t kPadding = 1;  // a mask of [batch, key]
    visible = (mask_type == kPadding && mask->dim() == 2 ? mask->unsqueeze(1).unsqueeze(1) : *mask)
                  .logical_not();
  }
  if (!with_weights) return {join(at::scaled_dot_product_attention(q, k, v, visible)), Tensor()};
  Tensor scores = q.matmul(k.mT()).div(std::sqrt(q.size(3)));
  if (visible)
    scores = scores.masked_fill(visible->logical_not(), -std::numeric_limits<double>::infinity());
  const Tensor weights = scores.softmax(-1);
  return {join(weights.matmul(v)), average_weights ? weights.mean(1) : weights};
}

Tensor addmm_activation(const Tensor& bias, const Tensor& a, const Tensor& b,
                        const at::Scalar& beta, const at::Scalar& alpha, bool use_gelu) {
  const Tensor y = bias.addmm(a, b, beta, alpha);
  return use_gelu ? at::gelu(y) : y.relu();
}

// nn.TransformerEncoder asks this before it packs a padded batch into a nested tensor, whose shapes
// would change with every batch.
bool may_nest(const Tensor& /*input*/, const Tensor& /*mask*/) { return false; }

}  // namespace

void register_attention_kernels(torch::Library& aten, torch::Library& autograd,
                                torch::Library& own) {
  const std::string shared =
      "Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, Tensor? scores, float "
      "cap";
  own.def(
      "attention_dropout(Tensor query, Tensor key, float dropout, Tensor low, Tensor high) -> "
      "Tensor");
  own.def("attention_scores(Tensor query, Tensor key, float scale, Tensor? grad=None) -> Tensor");
  own.def(("attention(" + shared + ", bool with_maxima) -> (Tensor, Tensor, Tensor)").c_str());
  own.def(("attention_backward(Tensor grad, " + shared +
           ", Tensor? slopes, Tensor output, Tensor normalizers, Tensor? grad_normalizers) -> "
           "(Tensor, Tensor, Tensor)")
              .c_str());
  own.def(
      "paged_attention(Tensor query, Tensor kv_pages, Tensor kv_lengths, Tensor page_table, Tensor "
      "query_starts, float? scale, int? sliding_window, float? soft_cap, float? k_scale, float? "
      "v_scale) -> Tensor");
  for (torch::Library* each : {&aten, &autograd})
    each->impl("scaled_dot_product_attention", TORCH_FN(attention_of_any_rank));
  aten.impl("_fused_sdp_choice", TORCH_FN(choose_attention));
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
  aten.impl("_native_multi_head_attention", TORCH_FN(multi_head_attention));
  aten.impl("_addmm_activation", TORCH_FN(addmm_activation));
  aten.impl("_transformer_encoder_layer_fwd",
            TORCH_FN(at::native::transformer_encoder_layer_forward));
  aten.impl("_nested_tensor_from_mask_left_aligned", TORCH_FN(may_nest));
}

}  // namespace torch_tpu::device
