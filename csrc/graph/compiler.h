// From a program's text to an executable: by way of the dump, the disk cache and the rehearsal.
#pragma once

#include <future>
#include <map>
#include <optional>
#include <string>

#include "graph/disk_cache.h"
#include "graph/settings.h"
#include "ops/target.h"
#include "pjrt/client.h"

namespace torch_tpu::graph {

/// The compile options that a TPU gets for a program with this many arguments.
std::string tpu_compile_options(size_t arguments);

class Compiler {
 public:
  Compiler(const pjrt::Client& client, const Settings& settings);

  /// What programs are lowered for. In a rehearsal that is the TPU, whatever runs them.
  const ops::Target& target() const { return target_; }

  /// If it is interrupted the compile goes on, and the next call for `text` waits for the rest.
  pjrt::LoadedExecutable compile(const std::string& text, size_t arguments) const;

  /// Whether `text` compiles. Nothing is cached, dumped or counted.
  bool accepts(const std::string& text) const;

 private:
  pjrt::LoadedExecutable find_or_compile(const std::string& text, size_t arguments) const;
  pjrt::LoadedExecutable compile_afresh(const std::string& text, size_t arguments) const;
  void dump(const std::string& text) const;

  const pjrt::Client& client_;
  bool on_tpu_;
  ops::Target target_;
  std::string options_;
  std::string dump_dir_;
  std::optional<pjrt::Topology> rehearsal_;
  std::optional<DiskCache> cache_;
  /// By text. Only the main thread can be interrupted, so no other uses this.
  mutable std::map<std::string, std::future<pjrt::LoadedExecutable>> interrupted_;
};

}  // namespace torch_tpu::graph
