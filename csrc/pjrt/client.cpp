#include "pjrt/client.h"

#include "base/error.h"
#include "base/protobuf.h"

namespace torch_tpu::pjrt {
namespace {

using protobuf::bytes_field;
using protobuf::number_field;

std::string option_override(const Option& option) {
  if (const auto* flag = std::get_if<bool>(&option.second)) return number_field(2, *flag ? 1 : 0);
  if (const auto* number = std::get_if<int64_t>(&option.second)) return number_field(3, *number);
  return bytes_field(1, std::get<std::string>(option.second));
}

PJRT_NamedValue named_value(const Option& option) {
  PJRT_NamedValue value{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                        .name = option.first.data(),
                        .name_size = option.first.size(),
                        .value_size = 1};
  if (const auto* flag = std::get_if<bool>(&option.second)) {
    value.type = PJRT_NamedValue_kBool;
    value.bool_value = *flag;
  } else if (const auto* number = std::get_if<int64_t>(&option.second)) {
    value.type = PJRT_NamedValue_kInt64;
    value.int64_value = *number;
  } else {
    const auto& text = std::get<std::string>(option.second);
    value.type = PJRT_NamedValue_kString;
    value.string_value = text.data();
    value.value_size = text.size();
  }
  return value;
}

PJRT_Program mlir_program(std::string_view text) {
  constexpr std::string_view kFormat = "mlir";
  return {.struct_size = PJRT_Program_STRUCT_SIZE,
          .code = const_cast<char*>(text.data()),
          .code_size = text.size(),
          .format = kFormat.data(),
          .format_size = kFormat.size()};
}

PJRT_Client* create_client(const Plugin& plugin, const Options& options) {
  std::vector<PJRT_NamedValue> values;
  for (const Option& option : options) values.push_back(named_value(option));
  return PJRT_CALL(plugin, Client_Create, .create_options = values.data(),
                   .num_options = values.size())
      .client;
}

std::string serialized(const Plugin& plugin, PJRT_TopologyDescription* topology) {
  const auto args = PJRT_CALL(plugin, TopologyDescription_Serialize, .topology = topology);
  std::string bytes(args.serialized_bytes, args.serialized_bytes_size);
  args.serialized_topology_deleter(args.serialized_topology);
  const auto devices =
      PJRT_CALL(plugin, TopologyDescription_GetDeviceDescriptions, .topology = topology);
  return str(devices.num_descriptions, " devices\n", bytes);
}

// libtpu takes a host to have four chips unless it is told otherwise.
PJRT_TopologyDescription* create_topology(const Plugin& plugin, std::string_view name) {
  constexpr std::string_view kBounds = "chips_per_host_bounds";
  constexpr std::array<int64_t, 3> kOneChip{1, 1, 1};
  const PJRT_NamedValue bounds{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                               .name = kBounds.data(),
                               .name_size = kBounds.size(),
                               .type = PJRT_NamedValue_kInt64List,
                               .int64_array_value = kOneChip.data(),
                               .value_size = kOneChip.size()};
  return PJRT_CALL(plugin, TopologyDescription_Create, .topology_name = name.data(),
                   .topology_name_size = name.size(), .create_options = &bounds,
                   .num_options = name.ends_with(":1x1") ? 1U : 0U)
      .topology;
}

}  // namespace

std::string compile_options(const Options& overrides, bool tupled_arguments,
                            std::span<const int64_t> replicas, Effort effort) {
  constexpr uint64_t kUnset = ~uint64_t{0};
  std::string build = number_field(1, kUnset) +                                // device_ordinal
                      number_field(4, std::max<size_t>(replicas.size(), 1)) +  // num_replicas
                      number_field(5, 1);                                      // num_partitions
  if (!replicas.empty()) {
    std::string ids;
    for (int64_t id : replicas) ids += number_field(1, id);
    // device_assignment: replica_count, computation_count and computation_devices
    build +=
        bytes_field(9, number_field(1, replicas.size()) + number_field(2, 1) + bytes_field(3, ids));
  }
  if (effort != Effort::Default) build += number_field(24, static_cast<uint64_t>(effort));
  std::string proto = number_field(2, tupled_arguments ? 1 : 0) + bytes_field(3, build) +
                      number_field(4, replicas.empty() ? 1 : 0);  // compile_portable_executable
  for (const Option& option : overrides) {
    proto += bytes_field(7, bytes_field(1, option.first) + bytes_field(2, option_override(option)));
  }
  return proto;
}

Client::Client(const Plugin& plugin, const Options& options)
    : plugin_(plugin), client_(create_client(plugin, options)) {
  const auto args = PJRT_CALL(plugin, Client_AddressableDevices, .client = client_);
  devices_ = {args.addressable_devices, args.num_addressable_devices};
  require(!devices_.empty(), "the PJRT plugin found no device");
}

std::string Client::platform_name() const {
  const auto args = PJRT_CALL(plugin_, Client_PlatformName, .client = client_);
  return {args.platform_name, args.platform_name_size};
}

std::string Client::platform_version() const {
  const auto args = PJRT_CALL(plugin_, Client_PlatformVersion, .client = client_);
  return {args.platform_version, args.platform_version_size};
}

std::string Client::topology() const {
  try {
    // The client owns the description.
    return serialized(plugin_,
                      PJRT_CALL(plugin_, Client_TopologyDescription, .client = client_).topology);
  } catch (const Error&) {  // the description is optional in PJRT
    return str(PJRT_CALL(plugin_, Client_Devices, .client = client_).num_devices, " devices");
  }
}

std::string Client::device_kind(PJRT_Device* device) const {
  auto* description =
      PJRT_CALL(plugin_, Device_GetDescription, .device = device).device_description;
  const auto args = PJRT_CALL(plugin_, DeviceDescription_Kind, .device_description = description);
  return {args.device_kind, args.device_kind_size};
}

int Client::device_id(PJRT_Device* device) const {
  auto* description =
      PJRT_CALL(plugin_, Device_GetDescription, .device = device).device_description;
  return PJRT_CALL(plugin_, DeviceDescription_Id, .device_description = description).id;
}

std::vector<int64_t> Client::device_coords(PJRT_Device* device) const {
  auto* description =
      PJRT_CALL(plugin_, Device_GetDescription, .device = device).device_description;
  const auto args =
      PJRT_CALL(plugin_, DeviceDescription_Attributes, .device_description = description);
  for (const PJRT_NamedValue& entry : std::span(args.attributes, args.num_attributes)) {
    if (std::string_view(entry.name, entry.name_size) != "coords" ||
        entry.type != PJRT_NamedValue_kInt64List)
      continue;
    const std::span coords(entry.int64_array_value, entry.value_size);
    return {coords.begin(), coords.end()};
  }
  return {};
}

Client::Memory Client::memory(PJRT_Device* device) const {
  try {
    const auto stats = PJRT_CALL(plugin_, Device_MemoryStats, .device = device);
    return {stats.bytes_in_use,
            stats.bytes_limit_is_set ? std::optional(stats.bytes_limit) : std::nullopt};
  } catch (const Error&) {
    return {};  // the statistics are optional in PJRT
  }
}

LoadedExecutable Client::compile(std::string_view stablehlo, std::string_view options) const {
  const PJRT_Program program = mlir_program(stablehlo);
  return {plugin_,
          PJRT_CALL(plugin_, Client_Compile, .client = client_, .program = &program,
                    .compile_options = options.data(), .compile_options_size = options.size())
              .executable};
}

LoadedExecutable Client::load(std::string_view serialized) const {
  return {plugin_, PJRT_CALL(plugin_, Executable_DeserializeAndLoad, .client = client_,
                             .serialized_executable = serialized.data(),
                             .serialized_executable_size = serialized.size())
                       .loaded_executable};
}

Buffer Client::upload(PJRT_Device* device, const HostData& source, PJRT_Buffer_Type type,
                      std::span<const int64_t> dims) const {
  const auto semantics = source.owner ? PJRT_HostBufferSemantics_kImmutableUntilTransferCompletes
                                      : PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
  const auto args =
      PJRT_CALL(plugin_, Client_BufferFromHostBuffer, .client = client_, .data = source.data,
                .type = type, .dims = dims.data(), .num_dims = dims.size(),
                .host_buffer_semantics = semantics, .device = device);
  Buffer buffer(plugin_, args.buffer);
  const Event source_read(plugin_, args.done_with_host_buffer);
  if (source.owner) source_read.on_ready([owner = source.owner] {});
  return buffer;
}

Topology::Topology(const Plugin& plugin, std::string_view name)
    : Handle(plugin, create_topology(plugin, name)) {}

std::string Topology::serialize() const { return serialized(plugin(), get()); }

Executable Topology::compile(std::string_view stablehlo, std::string_view options) const {
  const PJRT_Program program = mlir_program(stablehlo);
  return {plugin(),
          PJRT_CALL(plugin(), Compile, .topology = get(), .program = &program,
                    .compile_options = options.data(), .compile_options_size = options.size())
              .executable};
}

}  // namespace torch_tpu::pjrt
