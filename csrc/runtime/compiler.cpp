#include "runtime/compiler.h"

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <iterator>
#include <thread>

#include "base/digest.h"
#include "base/error.h"
#include "base/interruption.h"
#include "base/policy.h"
#include "graph/pipeline.h"
#include "hlo/separate_updates.h"
#include "hlo/staged_sums.h"
#include "pjrt/cpu_options.h"
#include "runtime/runtime.h"

namespace torch_tpu::runtime {
namespace {

pjrt::Options client_compile_options(const pjrt::Client& client, const Settings& settings) {
  pjrt::Options options = common_options();
  options.insert(options.end(), settings.compile_options.begin(), settings.compile_options.end());
  if (client.platform_name() == "cpu")
    std::ranges::copy(pjrt::cpu_compile_options(), std::back_inserter(options));
  return options;
}

// An executable holds machine code for the processor that compiled it.
std::string processor_features() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("flags") || line.starts_with("Features")) return line;
  }
  return {};
}

// Says so if it lives for long, since a silent compile looks like a hang.
class LongCompileNotice {
 public:
  LongCompileNotice()
      : thread_([finished = finished_.get_future()] {
          if (finished.wait_for(policy::kLongCompile) == std::future_status::timeout) {
            std::cerr << "torch_tpu: compiling a program, which may take minutes. Later launches "
                         "of it need no compile.\n";
          }
        }) {}
  LongCompileNotice(LongCompileNotice&&) = delete;
  ~LongCompileNotice() {
    finished_ = {};
    thread_.join();
  }

 private:
  std::promise<void> finished_;
  std::thread thread_;
};

pjrt::MemoryUse memory_of(const pjrt::LoadedExecutable& loaded) {
  try {
    return loaded.executable().memory_use();
  } catch (const Error&) {
    return {};  // the statistics are optional in PJRT
  }
}

}  // namespace

LoadedProgram::LoadedProgram(pjrt::LoadedExecutable loaded)
    : executable(std::move(loaded)), memory(memory_of(executable)) {
  stats().program_bytes += memory.code;
}

LoadedProgram::~LoadedProgram() { stats().program_bytes -= memory.code; }

Compiler::Compiler(const pjrt::Client& client, const Settings& settings)
    : client_(client),
      on_tpu_(client.platform_name() == "tpu"),
      on_cpu_(client.platform_name() == "cpu"),
      options_(on_tpu_ ? common_options() : client_compile_options(client, settings)),
      tpu_options_(settings.tpu_compile_options),
      dump_dir_(settings.dump_dir) {
  const std::string kind = client.device_kind(client.devices()[0]);
  target_.uses_eigen = target_.rounds_correctly = target_.reorders_windows = on_cpu_;
  if (on_tpu_) target_ = ops::tpu_target(kind);
  if (!settings.rehearsal_topology.empty()) {
    target_ = ops::tpu_target(settings.rehearsal_topology);
    target_.runs_mosaic = on_tpu_;
    rehearsal_.emplace(pjrt::Plugin::load(settings.rehearsal_plugin), settings.rehearsal_topology);
  }
  target_.has_host_memory = !on_cpu_;
  if (on_tpu_) overlap_options_ = overlap_options(target_);
  // A rehearsal is of the final code, and a level that the user has set leaves nothing to choose.
  has_tiers_ = settings.quick_compiles && (on_tpu_ || on_cpu_) && !rehearsal_ &&
               user_flags().find("optimization_level") == std::string::npos;
  if (settings.cache_dir.empty()) return;
  // One program compiles to different code for two slices of the same chip. The CPU plugin's
  // topology is only its number of devices, on which no code depends.
  const std::string slice = on_cpu_ ? "" : client.topology();
  std::string identity = str(client.plugin().build(), '\n', client.platform_version(), '\n', kind,
                             '\n', Digest().add(slice).hex(), '\n', processor_features(), '\n',
                             pjrt::compile_options(options_, false, {}), '\n', user_flags());
  // An entry then also says that this libtpu accepted the program for this chip.
  if (rehearsal_)
    identity += str(rehearsal_->plugin().build(), '\n', settings.rehearsal_topology, '\n');
  cache_.emplace(settings.cache_dir, settings.cache_bytes, identity);
  if (on_tpu_ && !rehearsal_)
    precompiled_.emplace(settings.cache_dir, settings.cache_bytes, client.plugin(), target_.chip,
                         slice);
}

std::string Compiler::text_for_plugin(const std::string& text) const {
  return on_cpu_ ? hlo::with_staged_sums(hlo::with_separate_updates(text)) : text;
}

pjrt::LoadedExecutable Compiler::compile_afresh(const Source& source,
                                                const std::string& text) const {
  if (rehearsal_) rehearsal_->compile(source.text, tpu_compile_options(source, tpu_options_));
  if (!source.replicas.empty() && source.tier == Tier::Final && !overlap_options_.empty() &&
      !overlap_refused_) {
    pjrt::Options options = tpu_options_;
    options.insert(options.end(), overlap_options_.begin(), overlap_options_.end());
    try {
      return client_.compile(text, tpu_compile_options(source, options));
    } catch (const Error& error) {
      // Options come and go with libtpu's releases. If the program is at fault, this throws too.
      if (error.kind() == Error::Kind::OutOfMemory) throw;
      pjrt::LoadedExecutable plain =
          client_.compile(text, tpu_compile_options(source, tpu_options_));
      overlap_refused_ = true;
      std::cerr << str(
          "torch_tpu: collectives may not overlap compute, since libtpu refused the "
          "options for that: ",
          error.what(), '\n');
      return plain;
    }
  }
  if (on_tpu_) return client_.compile(text, tpu_compile_options(source, tpu_options_));
  pjrt::Options options = options_;
  if (source.tier == Tier::Quick)
    std::ranges::copy(pjrt::quick_cpu_compile_options(text), std::back_inserter(options));
  return client_.compile(text, pjrt::compile_options(options, false, source.replicas));
}

pjrt::LoadedExecutable Compiler::compile_interruptibly(const Source& source,
                                                       const std::string& text) const {
  const LongCompileNotice notice;
  if (!interruptible()) return compile_afresh(source, text);
  auto resumed = interrupted_.extract(source);
  auto job = resumed ? std::move(resumed.mapped())
                     : in_background([=, this] { return compile_afresh(source, text); });
  try {
    wait_interruptibly(job);
  } catch (...) {
    interrupted_.emplace(source, std::move(job));
    throw;
  }
  return job.get();
}

void Compiler::dump(const Source& source) const {
  if (!dump_dir_.empty())
    graph::write_dump(str(dump_dir_, '/', Digest().add(source.text).hex(), ".mlir"), source.text);
}

std::string Compiler::cache_key(const Source& source, const std::string& text) const {
  std::string key = text + join(source.replicas);
  if (!source.replicas.empty()) key += pjrt::compile_options(overlap_options_, false, {});
  return source.tier == Tier::Quick ? key + "quick" : key;
}

std::shared_ptr<const LoadedProgram> Compiler::load_cached(const Source& source,
                                                           const std::string& key) const {
  auto saved = cache_ ? cache_->find(key) : std::nullopt;
  if (!saved && precompiled_) saved = precompiled_->find(source);
  try {
    return saved ? std::make_shared<LoadedProgram>(client_.load(*saved)) : nullptr;
  } catch (const Error&) {
    return nullptr;  // a bad entry costs only a compile
  }
}

std::shared_ptr<const LoadedProgram> Compiler::find_cached(const Source& source) const {
  auto program =
      cache_ ? load_cached(source, cache_key(source, text_for_plugin(source.text))) : nullptr;
  if (!program) return nullptr;
  dump(source);
  ++stats().disk_cache_hits;
  return program;
}

std::shared_ptr<const LoadedProgram> Compiler::compile(const Source& source,
                                                       Awaited awaited) const {
  const bool waits = awaited == Awaited::Yes;
  if (waits) dump(source);
  const std::string text = text_for_plugin(source.text);
  const std::string key = cache_key(source, text);
  if (auto program = load_cached(source, key)) {
    if (waits) ++stats().disk_cache_hits;
    return program;
  }

  const auto start = std::chrono::steady_clock::now();
  pjrt::LoadedExecutable executable =
      waits ? compile_interruptibly(source, text) : compile_afresh(source, text);
  ++(waits ? stats().compiles : stats().background_compiles);
  (waits ? stats().compile_nanoseconds : stats().background_nanoseconds) +=
      std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();

  try {
    if (cache_) cache_->store(key, executable.executable().serialize());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): not every plugin can serialise
  }
  return std::make_shared<LoadedProgram>(std::move(executable));
}

std::string Compiler::refusal(const Source& source) const {
  try {
    const LongCompileNotice notice;
    compile_afresh(source, text_for_plugin(source.text));
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace torch_tpu::runtime
