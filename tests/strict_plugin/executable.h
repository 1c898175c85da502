// Launching.
#pragma once

#include <map>
#include <set>

#include "strict_plugin/buffer.h"
#include "strict_plugin/program.h"

namespace torch_tpu::strict {

class LoadedExecutable {
 public:
  explicit LoadedExecutable(std::shared_ptr<const Program> compiled);

  struct Launch {
    std::vector<std::unique_ptr<Buffer>> outputs;
    std::shared_ptr<Signal> done;
  };

  /// If it throws, the arguments are as they were.
  Launch launch(Device& device, std::span<Buffer* const> arguments, std::span<const int64_t> kept,
                int launch_id);

  const std::shared_ptr<const Program> program;

 private:
  /// Its code takes a device's memory from its first launch there.
  std::shared_ptr<Allocation> code_on(Device& device);

  pjrt::MemoryUse memory_;
  std::vector<Shape> outputs_;
  std::set<size_t> host_arguments_, host_results_;
  std::mutex mutex_;
  std::map<const Device*, std::shared_ptr<Allocation>> code_;
};

}  // namespace torch_tpu::strict
