// Compiling, for a client or for a topology alone.
#pragma once

#include <memory>
#include <span>

#include "pjrt/client.h"
#include "strict_plugin/topology.h"

namespace torch_tpu::strict {

/// What both kinds of executable are.
class Program {
 public:
  /// With no `cpu` it is only for inspection.
  static std::shared_ptr<Program> compile(const Topology& topology, const pjrt::Client* cpu,
                                          std::string_view text, std::string_view options);
  static std::shared_ptr<Program> load(const Topology& topology, const pjrt::Client& cpu,
                                       std::string_view serialized);
  std::string serialize() const;

  /// The CPU compiler's count, with the least code that libtpu was seen to make.
  pjrt::MemoryUse memory() const;

  std::string topology_name, text;
  std::vector<int64_t> donated;
  /// The ids of its replicas' devices. None if it runs on any one.
  std::vector<int64_t> replicas;
  /// Absent for a Mosaic kernel, which only a TPU compiles.
  pjrt::LoadedExecutable inner;
  bool is_quick = false;
  int64_t more_temporaries = 0;
};

}  // namespace torch_tpu::strict
