#include "device/dispatch/overlap.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <array>

namespace torch_tpu::device {

using at::Tensor;

bool writes_apart(const c10::FunctionSchema& schema) {
  constexpr std::array kNames{
      "aten::cat",          "aten::gather",          "aten::index_select", "aten::take",
      "aten::index",        "aten::_index_put_impl", "aten::index_add",    "aten::index_copy",
      "aten::index_reduce", "aten::index_fill",      "aten::put",          "aten::scatter",
      "aten::scatter_add",  "aten::scatter_reduce",  "aten::linalg_cross"};
  std::string_view name = schema.name();
  if (name.ends_with('_')) name.remove_suffix(1);
  return std::ranges::find(kNames, name) != kNames.end();
}

void check_overlap(const Tensor& output, std::span<const c10::IValue> inputs, bool apart) {
  for (const c10::IValue& value : inputs) {
    if (value.isList()) check_overlap(output, value.toListRef(), apart);
    if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_alias_of(output)) {
      continue;
    }
    at::assert_no_partial_overlap(output, value.toTensor());
    if (apart) at::assert_no_overlap(output, value.toTensor());
  }
}

bool write_to_expanded(const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  const auto arguments = std::span(stack).last(schema.arguments().size());
  if (!arguments[0].isTensor() ||
      at::has_internal_overlap(arguments[0].toTensor()) != at::MemOverlap::Yes) {
    return false;
  }
  const bool puts = schema.name() == "aten::_index_put_impl_";
  const bool masks = schema.name() == "aten::masked_fill_";
  if (!puts && !masks && schema.name() != "aten::index_fill_") return false;
  TORCH_WARN("Use of ", puts ? "index_put_" : schema.name().substr(std::size("aten:")),
             " on expanded tensors is deprecated. Please clone() the tensor before performing this "
             "operation.");

  const Tensor& self = arguments[0].toTensor();
  Tensor distinct = self;
  std::vector<int64_t> repeated;
  for (int64_t axis = 0; axis < self.dim(); ++axis) {
    if (self.stride(axis) != 0 || self.size(axis) < 2) continue;
    repeated.push_back(axis);
    distinct = distinct.narrow(axis, 0, 1);
  }
  if (puts) {
    const Tensor places = at::arange(distinct.numel(), self.options().dtype(at::kLong))
                              .view(distinct.sizes())
                              .expand(self.sizes())
                              .index(arguments[1].toOptionalTensorList());
    distinct.put_(places, arguments[2].toTensor().to(self.device()).expand(places.sizes()),
                  arguments[3].toBool());
  } else {
    const Tensor mask = masks
                            ? arguments[1].toTensor().expand(self.sizes())
                            : at::full(self.sizes(), false, self.options().dtype(at::kBool))
                                  .index_fill_(arguments[1].toInt(), arguments[2].toTensor(), true);
    if (const c10::IValue& value = arguments.back(); value.isTensor()) {
      distinct.masked_fill_(mask.any(repeated, true), value.toTensor());
    } else {
      distinct.masked_fill_(mask.any(repeated, true), value.toScalar());
    }
  }
  stack.resize(stack.size() - arguments.size() + 1);
  return true;
}

}  // namespace torch_tpu::device
