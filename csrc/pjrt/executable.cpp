#include "pjrt/executable.h"

namespace torch_tpu::pjrt {

std::string Executable::serialize() const {
  const auto args = PJRT_CALL(plugin(), Executable_Serialize, .executable = get());
  std::string bytes(args.serialized_bytes, args.serialized_bytes_size);
  args.serialized_executable_deleter(args.serialized_executable);
  return bytes;
}

MemoryUse Executable::memory_use() const {
  const auto stats = PJRT_CALL(plugin(), Executable_GetCompiledMemoryStats, .executable = get());
  return {.arguments = stats.argument_size_in_bytes,
          .outputs = stats.output_size_in_bytes,
          .aliased = stats.alias_size_in_bytes,
          .temporaries = stats.temp_size_in_bytes,
          .code = stats.generated_code_size_in_bytes};
}

std::map<std::string, double> Executable::cost_analysis() const {
  const auto args = PJRT_CALL(plugin(), Executable_GetCostAnalysis, .executable = get());
  std::map<std::string, double> totals;
  for (const PJRT_NamedValue& entry : std::span(args.properties, args.num_properties)) {
    if (entry.type == PJRT_NamedValue_kFloat) {
      totals.emplace(std::string(entry.name, entry.name_size), entry.float_value);
    }
  }
  return totals;
}

std::string Executable::optimized_program() const {
  // The first call only reports the size.
  PJRT_Program program{.struct_size = PJRT_Program_STRUCT_SIZE};
  PJRT_CALL(plugin(), Executable_OptimizedProgram, .executable = get(), .program = &program);
  std::string bytes(program.code_size, '\0');
  program.code = bytes.data();
  PJRT_CALL(plugin(), Executable_OptimizedProgram, .executable = get(), .program = &program);
  return bytes;
}

Executable LoadedExecutable::executable() const {
  return {
      plugin(),
      PJRT_CALL(plugin(), LoadedExecutable_GetExecutable, .loaded_executable = get()).executable};
}

LoadedExecutable::Launch LoadedExecutable::launch(PJRT_Device* device,
                                                  std::span<PJRT_Buffer* const> arguments,
                                                  std::span<const int64_t> kept,
                                                  size_t output_count, int launch_id) const {
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE,
                              .launch_id = launch_id,
                              .non_donatable_input_indices = kept.data(),
                              .num_non_donatable_input_indices = kept.size()};
  PJRT_Buffer* const* argument_list = arguments.data();
  std::vector<PJRT_Buffer*> outputs(output_count);
  PJRT_Buffer** output_list = outputs.data();
  PJRT_Event* done = nullptr;
  PJRT_CALL(plugin(), LoadedExecutable_Execute, .executable = get(), .options = &options,
            .argument_lists = &argument_list, .num_devices = 1, .num_args = arguments.size(),
            .output_lists = &output_list, .device_complete_events = &done,
            .execute_device = device);
  Launch launch{.done = {plugin(), done}};
  launch.outputs.reserve(output_count);
  for (PJRT_Buffer* output : outputs) launch.outputs.emplace_back(plugin(), output);
  return launch;
}

}  // namespace torch_tpu::pjrt
