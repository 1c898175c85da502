// Compiled programs.
#pragma once

#include <map>
#include <span>
#include <string>

#include "pjrt/buffer.h"

namespace torch_tpu::pjrt {

struct MemoryUse {
  int64_t arguments = 0, outputs = 0, aliased = 0, temporaries = 0, code = 0;

  int64_t total() const { return arguments + outputs - aliased + temporaries; }
};

/// A program that can be inspected and saved.
class Executable : public Handle<PJRT_Executable> {
 public:
  using Handle::Handle;

  std::string serialize() const;
  MemoryUse memory_use() const;
  /// The compiler's own totals, such as "flops" and "bytes accessed".
  std::map<std::string, double> cost_analysis() const;
  /// A serialised HloModuleProtoWithConfig.
  std::string optimized_program() const;
};

/// A program that can run on any device of its client.
class LoadedExecutable : public Handle<PJRT_LoadedExecutable> {
 public:
  using Handle::Handle;

  struct Launch {
    std::vector<Buffer> outputs;
    Event done;
  };

  Executable executable() const;

  /// Starts the program. The arguments at `kept` are not donated, whatever the program says.
  /// Replicas find each other by `launch_id`.
  Launch launch(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments,
                std::span<const int64_t> kept, size_t output_count, int launch_id = 0) const;
};

}  // namespace torch_tpu::pjrt
