#include "device/dispatch/output_rules.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

#include "device/dispatch/overlap.h"

namespace torch_tpu::device {

OutputRules::OutputRules(const c10::FunctionSchema& schema, const Binding& binding, bool in_place)
    : in_place_(in_place),
      casts_(binding.lowering.strides == ops::Strides::Pointwise),
      fills_(binding.slots[0].param == ops::Param::Shape && binding.random < 0),
      apart_(writes_apart(schema)),
      updates_(in_place || binding.has_in_place_form) {
  const std::string& name = schema.name();
  if (name == "aten::cat") casts_ = true;
  if (name == "aten::complex" || name == "aten::polar") casts_ = false;
  ends_with_a_number_ = name == "aten::masked_fill_" || name == "aten::index_fill_";
  if (name == "aten::abs_") cast_refusal_ = "In-place abs is not supported for complex tensors.";
}

void OutputRules::check_cast(at::ScalarType result, at::ScalarType output) const {
  TORCH_CHECK(c10::canCast(result, output), "result type ", result,
              " can't be cast to the desired output type ", output);
  TORCH_CHECK(cast_refusal_ == nullptr, cast_refusal_);
  TORCH_CHECK(casts_, "Expected out tensor to have dtype ", result, ", but got ", output,
              " instead");
}

void OutputRules::resize(const at::Tensor& output, const Layout& layout,
                         Arguments arguments) const {
  const auto is_output = [&](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().is_same(output);
  };
  TORCH_CHECK(!in_place_ && std::ranges::none_of(arguments, is_output), "output with shape ",
              output.sizes(), " doesn't match the broadcast shape ", layout.sizes);
  at::native::resize_output(output, layout.sizes);
  output.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides);
}

void OutputRules::prepare(const at::Tensor& output, const Layout& layout,
                          Arguments arguments) const {
  if (output.scalar_type() != layout.dtype) check_cast(layout.dtype, output.scalar_type());
  if (!fills_) at::assert_no_internal_overlap(output);
  if (output.sizes() != c10::IntArrayRef(layout.sizes)) resize(output, layout, arguments);
  if (fills_) return;
  if (ends_with_a_number_) arguments = arguments.first(arguments.size() - 1);
  check_overlap(output, arguments.first(1), apart_ && !updates_);
  check_overlap(output, arguments.subspan(1), apart_);
}

}  // namespace torch_tpu::device
