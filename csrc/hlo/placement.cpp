#include "hlo/placement.h"

namespace torch_tpu::hlo {
namespace {

constexpr std::string_view kPlacement =
    "call_target_name = \"annotate_device_placement\", has_side_effect = true, "
    "mhlo.frontend_attributes = {_xla_buffer_placement = ";
constexpr std::string_view kHostMemory = "\"pinned_host\"}", kDeviceMemory = "\"device\"}";

Value placed(Value x, std::string_view memory) {
  return x.builder().emit("stablehlo.custom_call", {x}, x.type(), str(kPlacement, memory));
}

}  // namespace

Value to_host(Value x) { return placed(x, kHostMemory); }
Value from_host(Value x) { return placed(x, kDeviceMemory); }

bool is_placement(const Instruction& instruction) {
  return instruction.attributes.starts_with(kPlacement);
}

bool is_on_host(Value x) {
  const Instruction* maker = x.builder().maker(x);
  return maker != nullptr && is_placement(*maker) && maker->attributes.ends_with(kHostMemory);
}

}  // namespace torch_tpu::hlo
