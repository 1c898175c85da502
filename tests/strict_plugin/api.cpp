// The C API, over the plugin's classes. A function that the product does not call is left out.
#include <pthread.h>

#include <algorithm>

#include "base/protobuf.h"
#include "strict_plugin/executable.h"
#include "strict_plugin/profiler.h"
#include "strict_plugin/rules.h"
#include "strict_plugin/settings.h"

namespace torch_tpu::strict {
namespace {

using Event = std::shared_ptr<Signal>;

struct Executable {
  std::shared_ptr<const Program> program;
  pjrt::Executable inner = program->inner ? program->inner.executable() : pjrt::Executable{};
};

/// The class behind each of the API's handles.
template <typename Handle>
struct Behind;
// clang-format off
template <> struct Behind<PJRT_Error> { using Type = Error; };
template <> struct Behind<PJRT_Event> { using Type = Event; };
template <> struct Behind<PJRT_Client> { using Type = Client; };
template <> struct Behind<PJRT_Device> { using Type = Device; };
template <> struct Behind<PJRT_DeviceDescription> { using Type = Device; };
template <> struct Behind<PJRT_Buffer> { using Type = Buffer; };
template <> struct Behind<PJRT_Executable> { using Type = Executable; };
template <> struct Behind<PJRT_LoadedExecutable> { using Type = LoadedExecutable; };
template <> struct Behind<PJRT_TopologyDescription> { using Type = const Topology; };
template <> struct Behind<PJRT_SerializedExecutable> { using Type = std::string; };
template <> struct Behind<PJRT_SerializedTopology> { using Type = std::string; };
// clang-format on

template <typename Handle>
auto& object(const Handle* handle) {
  require(handle != nullptr, "a handle is null");
  return *reinterpret_cast<Behind<Handle>::Type*>(const_cast<Handle*>(handle));
}

template <typename Handle>
void lend(Handle*& out, typename Behind<Handle>::Type& value) {
  out = static_cast<Handle*>(const_cast<void*>(static_cast<const void*>(&value)));
}

template <typename Handle>
void give(Handle*& out, auto&&... arguments) {
  lend(out, *new Behind<Handle>::Type{std::forward<decltype(arguments)>(arguments)...});
}

template <typename Handle>
void destroy(Handle* handle) {
  if (handle != nullptr) delete &object(handle);
}

void lend_text(const char*& data, size_t& size, std::string_view text) {
  data = text.data();
  size = text.size();
}

PJRT_Error* error_of(const Outcome& outcome) {
  PJRT_Error* error = nullptr;
  if (outcome) give(error, *outcome);
  return error;
}

std::atomic<bool> initialized = false, forked = false;

template <typename Args, size_t kSize, auto kBody>
PJRT_Error* entry(Args* args) {
  return error_of(outcome_of([&] {
    require(!forked, "the TPU cannot be used after a fork");
    require(initialized || std::is_same_v<Args, PJRT_Plugin_Initialize_Args>,
            "the plugin has not been initialised");
    require(args->struct_size >= kSize, "the arguments' struct_size is too small");
    kBody(*args);
  }));
}

#define SERVE(Name, ...)                                                      \
  api.PJRT_##Name = entry<PJRT_##Name##_Args, PJRT_##Name##_Args_STRUCT_SIZE, \
                          []([[maybe_unused]] PJRT_##Name##_Args& args) __VA_ARGS__>

void serve_errors_and_events(PJRT_Api& api) {
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* args) { destroy(args->error); };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
    lend_text(args->message, args->message_size, object(args->error).what());
  };
  api.PJRT_Error_GetCode = [](PJRT_Error_GetCode_Args* args) -> PJRT_Error* {
    const bool exhausted = object(args->error).kind() == Error::Kind::OutOfMemory;
    args->code = exhausted ? PJRT_Error_Code_RESOURCE_EXHAUSTED : PJRT_Error_Code_INVALID_ARGUMENT;
    return nullptr;
  };
  SERVE(Event_Destroy, { destroy(args.event); });
  SERVE(Event_IsReady, { args.is_ready = object(args.event)->ready(); });
  SERVE(Event_Await, { object(args.event)->wait(); });
  SERVE(Event_OnReady, {
    object(args.event)
        ->on_ready([callback = args.callback, user = args.user_arg](const Outcome& outcome) {
          callback(error_of(outcome), user);
        });
  });
}

const std::string& version() {
  // What it makes depends on the CPU plugin's build too.
  static const auto& text =
      *new std::string(str("strict plugin", rounds() ? ", rounding as a chip may," : "",
                           " over the CPU plugin ", pjrt::Plugin::load(CPU_PLUGIN).build()));
  return text;
}

void serve_clients(PJRT_Api& api) {
  SERVE(Plugin_Initialize, {
    if (!initialized.exchange(true)) pthread_atfork(nullptr, nullptr, [] { forked = true; });
  });
  SERVE(Client_Create, {
    require(args.num_options == 0, "a TPU client takes none of these options");
    lend(args.client, Client::create());
  });
  SERVE(Client_PlatformName, { lend_text(args.platform_name, args.platform_name_size, "tpu"); });
  SERVE(Client_PlatformVersion,
        { lend_text(args.platform_version, args.platform_version_size, version()); });
  SERVE(Client_AddressableDevices, {
    static const auto& handles = *new std::vector([&] {
      std::vector<PJRT_Device*> all;
      for (Device& device : object(args.client).devices) lend(all.emplace_back(), device);
      return all;
    }());
    args.addressable_devices = handles.data();
    args.num_addressable_devices = handles.size();
  });
  SERVE(Client_TopologyDescription, { lend(args.topology, object(args.client).topology); });
  SERVE(Device_GetDescription, { lend(args.device_description, object(args.device)); });
  SERVE(DeviceDescription_Id, { args.id = static_cast<int>(object(args.device_description).id); });
  SERVE(DeviceDescription_Attributes, {
    args.attributes = &object(args.device_description).attribute;
    args.num_attributes = 1;
  });
  SERVE(DeviceDescription_Kind, {
    lend_text(args.device_kind, args.device_kind_size,
              object(args.device_description).client.topology.chip.kind);
  });
  SERVE(Device_MemoryStats, {
    Device& device = object(args.device);
    const std::scoped_lock lock(device.mutex);
    args.bytes_in_use = device.bytes_in_use;
    args.peak_bytes_in_use = device.peak_bytes;
    args.bytes_limit = device.client.memory_limit;
    args.peak_bytes_in_use_is_set = args.bytes_limit_is_set = true;
  });
  SERVE(TopologyDescription_Create,
        { give(args.topology, Topology::named({args.topology_name, args.topology_name_size})); });
  SERVE(TopologyDescription_GetDeviceDescriptions,
        { args.num_descriptions = object(args.topology).devices; });
  SERVE(TopologyDescription_Destroy, { destroy(args.topology); });
  SERVE(TopologyDescription_Serialize, {
    give(args.serialized_topology, object(args.topology).layout());
    lend_text(args.serialized_bytes, args.serialized_bytes_size, object(args.serialized_topology));
    args.serialized_topology_deleter = destroy;
  });
}

void upload(PJRT_Client_BufferFromHostBuffer_Args& args) {
  require(args.num_byte_strides == 0 && args.device_layout == nullptr,
          "the strict plugin takes only row-major uploads");
  auto buffer = Buffer::upload(
      object(args.device), {args.type, {args.dims, args.dims + args.num_dims}}, args.data,
      args.host_buffer_semantics == PJRT_HostBufferSemantics_kImmutableOnlyDuringCall);
  give(args.done_with_host_buffer, buffer->ready);
  lend(args.buffer, *buffer.release());
}

void copy_to_host(PJRT_Buffer_ToHostBuffer_Args& args) {
  const Buffer& buffer = object(args.src);
  std::vector<int64_t> order = buffer.shape.minor_to_major();
  if (const PJRT_Buffer_MemoryLayout* layout = args.host_layout) {
    require(layout->type == PJRT_Buffer_MemoryLayout_Type_Tiled && layout->tiled.num_tiles == 0,
            "a host's layout must be of the type Tiled, with no tiles");
    order.assign(layout->tiled.minor_to_major,
                 layout->tiled.minor_to_major + layout->tiled.minor_to_major_size);
  }
  give(args.event, buffer.copy_to_host({static_cast<std::byte*>(args.dst), args.dst_size}, order));
}

void serve_buffers(PJRT_Api& api) {
  SERVE(Client_BufferFromHostBuffer, { upload(args); });
  SERVE(Buffer_ToHostBuffer, { copy_to_host(args); });
  SERVE(Buffer_Destroy, { destroy(args.buffer); });
  SERVE(Buffer_IsDeleted, { args.is_deleted = object(args.buffer).deleted(); });
  SERVE(Buffer_IsOnCpu, { args.is_on_cpu = false; });
  SERVE(Buffer_Dimensions, {
    args.dims = object(args.buffer).shape.dims.data();
    args.num_dims = object(args.buffer).shape.dims.size();
  });
  SERVE(Buffer_ReadyEvent, {
    object(args.buffer).contents();
    give(args.event, object(args.buffer).ready);
  });
  SERVE(Buffer_CopyToDevice, {
    lend(args.dst_buffer, *object(args.buffer).copy_to(object(args.dst_device)).release());
  });
}

std::shared_ptr<Program> compile(const Topology& topology, const pjrt::Client* cpu,
                                 const auto& args) {
  const PJRT_Program& program = *args.program;
  require(std::string_view(program.format, program.format_size) == "mlir", "expected MLIR");
  return Program::compile(topology, cpu, {program.code, program.code_size},
                          {args.compile_options, args.compile_options_size});
}

void execute(PJRT_LoadedExecutable_Execute_Args& args) {
  require(args.num_devices == 1, "the strict plugin launches on one device at a time");
  std::vector<Buffer*> arguments;
  for (PJRT_Buffer* handle : std::span(args.argument_lists[0], args.num_args))
    arguments.push_back(&object(handle));
  const PJRT_ExecuteOptions& options = *args.options;
  auto launch =
      object(args.executable)
          .launch(object(args.execute_device), arguments,
                  {options.non_donatable_input_indices, options.num_non_donatable_input_indices},
                  options.launch_id);
  for (size_t i = 0; i < launch.outputs.size(); ++i)
    lend(args.output_lists[0][i], *launch.outputs[i].release());
  if (args.device_complete_events != nullptr) give(args.device_complete_events[0], launch.done);
}

void optimized_program(PJRT_Executable_OptimizedProgram_Args& args) {
  using protobuf::bytes_field;
  using protobuf::number_field;
  // For a Mosaic kernel it is a module whose one computation is empty.
  const pjrt::Executable& inner = object(args.executable).inner;
  const std::string bytes =
      inner ? inner.optimized_program()
            : bytes_field(1, bytes_field(3, number_field(5, 1)) + number_field(6, 1));
  if (args.program->code != nullptr) bytes.copy(args.program->code, args.program->code_size);
  args.program->code_size = bytes.size();
}

void serve_executables(PJRT_Api& api) {
  SERVE(Compile, { give(args.executable, compile(object(args.topology), nullptr, args)); });
  SERVE(Client_Compile, {
    const Client& client = object(args.client);
    give(args.executable, compile(client.topology, &client.inner, args));
  });
  SERVE(Executable_DeserializeAndLoad, {
    const Client& client = object(args.client);
    give(args.loaded_executable,
         Program::load(client.topology, client.inner,
                       {args.serialized_executable, args.serialized_executable_size}));
  });
  SERVE(LoadedExecutable_Execute, { execute(args); });
  SERVE(LoadedExecutable_Destroy, { destroy(args.executable); });
  SERVE(LoadedExecutable_GetExecutable,
        { give(args.executable, object(args.loaded_executable).program); });
  SERVE(Executable_Destroy, { destroy(args.executable); });
  SERVE(Executable_Serialize, {
    give(args.serialized_executable, object(args.executable).program->serialize());
    lend_text(args.serialized_bytes, args.serialized_bytes_size,
              object(args.serialized_executable));
    args.serialized_executable_deleter = destroy;
  });
  SERVE(Executable_GetCompiledMemoryStats, {
    const pjrt::MemoryUse use = object(args.executable).program->memory();
    args.generated_code_size_in_bytes = use.code;
    args.argument_size_in_bytes = use.arguments;
    args.output_size_in_bytes = use.outputs;
    args.alias_size_in_bytes = use.aliased;
    args.temp_size_in_bytes = use.temporaries;
  });
  // These two are the CPU compiler's, and so hold no cycles.
  SERVE(Executable_GetCostAnalysis, {
    args.num_properties = 0;
    if (const pjrt::Executable& inner = object(args.executable).inner) {
      const auto found =
          PJRT_CALL(inner.plugin(), Executable_GetCostAnalysis, .executable = inner.get());
      args.properties = found.properties;
      args.num_properties = found.num_properties;
    }
  });
  SERVE(Executable_OptimizedProgram, { optimized_program(args); });
}

}  // namespace
}  // namespace torch_tpu::strict

extern "C" [[gnu::visibility("default")]] const PJRT_Api* GetPjrtApi() {
  using namespace torch_tpu::strict;  // NOLINT(*-using-namespace)
  static const PJRT_Api kApi = [] {
    PJRT_Api api{.struct_size = PJRT_Api_STRUCT_SIZE,
                 .extension_start = profiler_extension(),
                 .pjrt_api_version = {.struct_size = PJRT_Api_Version_STRUCT_SIZE,
                                      .major_version = PJRT_API_MAJOR,
                                      .minor_version = PJRT_API_MINOR}};
    serve_errors_and_events(api);
    serve_clients(api);
    serve_buffers(api);
    serve_executables(api);
    return api;
  }();
  return &kApi;
}

/// For vocabulary.py: a program's words, one on each line, until the next call.
extern "C" [[gnu::visibility("default")]] const char* StrictPluginWords(const char* text) {
  using namespace torch_tpu::strict;  // NOLINT(*-using-namespace)
  static std::string lines;
  lines.clear();
  for (const std::string& word : words_of(Module(text))) lines += word + '\n';
  return lines.c_str();
}
