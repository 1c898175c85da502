// From a program's text to an executable: by way of the dump, the disk cache and the rehearsal.
#pragma once

#include <atomic>
#include <future>
#include <map>
#include <optional>
#include <string>

#include "runtime/precompiled.h"
#include "runtime/settings.h"

namespace torch_tpu::runtime {

/// Whether a compile holds up the user's code.
enum class Awaited : uint8_t { Yes, No };

/// An executable, whose code counts as the device's memory for as long as it lives.
class LoadedProgram {
 public:
  explicit LoadedProgram(pjrt::LoadedExecutable loaded);
  LoadedProgram(LoadedProgram&&) = delete;
  ~LoadedProgram();

  const pjrt::LoadedExecutable executable;
  /// By the compiler's count. All is zero if the plugin does not say.
  const pjrt::MemoryUse memory;
};

class Compiler {
 public:
  Compiler(const pjrt::Client& client, const Settings& settings);

  /// What programs are lowered for. In a rehearsal that is the TPU, whatever runs them.
  const ops::Target& target() const { return target_; }
  const std::string& dump_dir() const { return dump_dir_; }
  /// Null if there is none. Its entries hold for this plugin, this chip and these options.
  const DiskCache* cache() const { return cache_ ? &*cache_ : nullptr; }

  /// If it is interrupted the compile goes on, and the next call for `source` waits for the rest.
  std::shared_ptr<const LoadedProgram> compile(const Source& source,
                                               Awaited awaited = Awaited::Yes) const;
  /// The same if that takes no compile, and otherwise null.
  std::shared_ptr<const LoadedProgram> find_cached(const Source& source) const;
  /// Whether Tier::Quick is of any use.
  bool has_tiers() const { return has_tiers_; }

  /// Why it does not compile, or else nothing. Nothing is cached, dumped or counted.
  std::string refusal(const Source& source) const;

 private:
  std::string text_for_plugin(const std::string& text) const;
  void dump(const Source& source) const;
  /// In these, `text` is the source's, as the plugin is to get it.
  std::string cache_key(const Source& source, const std::string& text) const;
  std::shared_ptr<const LoadedProgram> load_cached(const Source& source,
                                                   const std::string& key) const;
  pjrt::LoadedExecutable compile_interruptibly(const Source& source, const std::string& text) const;
  pjrt::LoadedExecutable compile_afresh(const Source& source, const std::string& text) const;

  const pjrt::Client& client_;
  bool on_tpu_, on_cpu_, has_tiers_ = false;
  ops::Target target_;
  pjrt::Options options_, tpu_options_, overlap_options_;
  mutable std::atomic<bool> overlap_refused_ = false;
  std::string dump_dir_;
  std::optional<pjrt::Topology> rehearsal_;
  std::optional<DiskCache> cache_;
  std::optional<Precompiled> precompiled_;
  /// Only the main thread can be interrupted, so no other uses this.
  mutable std::map<Source, std::future<pjrt::LoadedExecutable>> interrupted_;
};

}  // namespace torch_tpu::runtime
