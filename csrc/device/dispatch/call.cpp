#include "device/dispatch/call.h"

#include <bit>

#include "device/autograd.h"

namespace torch_tpu::device {
namespace {

using ops::Param;
using Kind = ops::Argument::Kind;

bool has_type(const c10::Argument& argument, c10::TypeKind kind) {
  c10::TypePtr type = argument.real_type();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  return type->kind() == kind;
}

std::span<const int64_t> span_of(c10::IntArrayRef values) { return {values.data(), values.size()}; }

}  // namespace

Binding::Binding(c10::OperatorHandle handle, const ops::Lowering& lowering)
    : op(std::move(handle)),
      lowering(lowering),
      structured(
          op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional) &&
          !op.schema().is_mutable()),
      has_in_place_form(c10::Dispatcher::singleton()
                            .findSchema({op.schema().name() + '_', op.schema().overload_name()})
                            .has_value()),
      is_convolution(op.schema().name() == "aten::convolution"),
      is_cat(op.schema().name() == "aten::cat") {
  std::vector<int> positions;
  for (int i = 0; i < std::ssize(lowering.params); ++i) {
    const Param param = lowering.params[i];
    if (param == Param::Random) random = i;
    if (param == Param::Precision) precision = i;
    if (param == Param::Indices) takes_indices = true;
    if (param < Param::Context) positions.push_back(i);
  }
  auto next = positions.begin();
  for (const c10::Argument& argument : op.schema().arguments()) {
    Slot slot{.param =
                  has_type(argument, c10::TypeKind::TensorType) ? Param::Shape : Param::Constant};
    if (has_type(argument, c10::TypeKind::GeneratorType)) {
      generator = static_cast<int>(slots.size());
    } else if (next != positions.end()) {
      slot = {lowering.params[*next], *next};
      ++next;
    }
    if (argument.name() == "dtype" && op.schema().name().find("norm") == std::string::npos) {
      dtype = static_cast<int>(slots.size());
    }
    for (const char* name : {"self", "other", "element", "test_element"}) {
      slot.promotes |= argument.name() == name;
    }
    slots.push_back(slot);
  }
  require(next == positions.end(), "the lowering of ", op.schema().name(),
          " has too many parameters");
}

Call::Call(const Binding& binding, Arguments arguments, ops::Operation* described)
    : origin(current_origin()), binding_(binding), described_(described) {
  if (described != nullptr) described->arguments.resize(binding.lowering.params.size());
  const auto argument_at = [&](int position) {
    return described != nullptr && position >= 0 ? &described->arguments[position] : nullptr;
  };
  key.add(std::bit_cast<uintptr_t>(&binding) ^
          static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()));
  for (int i = 0; i < std::ssize(binding.slots); ++i) {
    const Binding::Slot& slot = binding.slots[i];
    if (i != binding.generator) take(arguments[i], slot, argument_at(slot.position));
  }
  if (binding.precision >= 0) {
    chosen_precision = scoped_precision();
    const auto level =
        static_cast<int64_t>(chosen_precision ? *chosen_precision : global_precision());
    take_number(ops::Number::of(level), {Param::Constant}, argument_at(binding.precision));
  }
  if (binding.random >= 0) {
    take_scalar({}, false, argument_at(binding.random));
    take_scalar({}, false, nullptr);
  }
  TORCH_CHECK(device >= 0, binding.op.schema().name(), ": expected a tensor on a tpu device");
  if (described != nullptr) described->scalar_count = scalars.size();
}

void Call::check_device(const at::Tensor& tensor) {
  const bool here = on_device(tensor);
  if (here && device < 0) device = tensor.device().index();
  TORCH_CHECK(here && tensor.device().index() == device,
              "Expected all tensors to be on the same device, but found at least two devices, tpu:",
              std::max<int>(device, 0), " and ", tensor.device(),
              "! (when checking the arguments of ", binding_.op.schema().name(), ")");
}

void Call::take(const c10::IValue& value, const Binding::Slot& slot, ops::Argument* argument) {
  if (value.isTensor() && value.toTensor().defined()) {
    take_tensor(value.toTensor(), slot, argument);
  } else if (value.isScalar()) {
    take_number(to_number(value.toScalar()), slot, argument);
  } else if (value.isList()) {
    const auto items = value.toListRef();
    key.add(items.size() << 8 | 1);
    if (argument != nullptr) argument->kind = Kind::List;
    for (const c10::IValue& item : items) {
      if (slot.param == Param::Constant) {
        const int64_t number = item.toScalar().toLong();
        key.add(number);
        if (argument != nullptr) argument->ints.push_back(number);
      } else {
        take(item, slot, argument == nullptr ? nullptr : &argument->items.emplace_back());
      }
    }
  } else if (value.isString()) {
    key.add(2).add(std::string_view(value.toStringRef()));
    if (argument != nullptr) *argument = {.kind = Kind::Text, .text = value.toStringRef()};
  } else {
    key.add(0);
  }
}

void Call::take_tensor(const at::Tensor& tensor, const Binding::Slot& slot,
                       ops::Argument* argument) {
  const auto dtype = static_cast<uint64_t>(tensor.scalar_type());
  if (tensor.is_cpu() && tensor.dim() == 0 && slot.param == Param::Operand) {
    key.add(dtype << 16 | (tensor.unsafeGetTensorImpl()->is_wrapped_number() ? 256 : 0) | 3);
    take_scalar(host_number(tensor), false, argument);
    return;
  }
  check_device(tensor);
  key.add(dtype << 16 | 4).add(span_of(tensor.sizes()));
  for (int64_t stride : tensor.strides()) key.add(stride);
  if (argument != nullptr) {
    hlo::Type type{to_dtype(tensor.scalar_type()), tensor.sizes().vec()};
    if (slot.param == Param::Shape) {
      *argument = {.kind = Kind::Shape, .type = std::move(type)};
    } else {
      *argument = {.kind = Kind::Tensor, .index = static_cast<uint32_t>(operands.size())};
      described_->operands.push_back(std::move(type));
    }
  }
  if (slot.param != Param::Shape) operands.push_back(operand_view(tensor, origin));
}

void Call::take_number(const ops::Number& number, const Binding::Slot& slot,
                       ops::Argument* argument) {
  const bool one = number.kind == ops::Number::Kind::Int && number.integer == 1;
  const auto kind = static_cast<uint64_t>(number.kind) << 8;
  if (slot.param == Param::Operand || (slot.param == Param::Factor && !one)) {
    key.add(kind | 5);
    take_scalar(number, !slot.promotes, argument);
    return;
  }
  key.add(kind | 6).add(number.integral() ? number.integer : std::bit_cast<uint64_t>(number.real));
  if (number.kind == ops::Number::Kind::Complex) key.add(std::bit_cast<uint64_t>(number.imag));
  if (argument == nullptr) return;
  *argument = {.kind = Kind::Number, .number = number};
  if (slot.param == Param::DType) {
    argument->type.dtype = to_dtype(static_cast<at::ScalarType>(number.integer));
  }
}

void Call::take_scalar(const ops::Number& number, bool checked, ops::Argument* argument) {
  if (argument != nullptr) {
    *argument = {.kind = Kind::Scalar, .index = static_cast<uint32_t>(scalars.size())};
  }
  scalars.push_back({number});
  must_fit.push_back(checked);
}

}  // namespace torch_tpu::device
