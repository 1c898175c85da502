#include "runtime/compiler.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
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

// With excess precision, a 16-bit result would depend on where a segment ends.
const pjrt::Options kCommonOptions{{"xla_allow_excess_precision", false}};

pjrt::Options client_compile_options(const pjrt::Client& client, const Settings& settings) {
  pjrt::Options options = kCommonOptions;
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

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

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

std::string tpu_compile_options(const Source& source, pjrt::Options more) {
  more.insert(more.end(), kCommonOptions.begin(), kCommonOptions.end());
  return pjrt::compile_options(more, source.arguments > policy::kMostUntupledArguments,
                               source.replicas);
}

Compiler::Compiler(const pjrt::Client& client, const Settings& settings)
    : client_(client),
      on_tpu_(client.platform_name() == "tpu"),
      on_cpu_(client.platform_name() == "cpu"),
      options_(on_tpu_ ? kCommonOptions : client_compile_options(client, settings)),
      tpu_options_(settings.tpu_compile_options),
      dump_dir_(settings.dump_dir) {
  const std::string kind = client.device_kind(client.devices()[0]);
  target_.uses_eigen = target_.rounds_correctly = on_cpu_;
  if (on_tpu_) target_ = ops::tpu_target(kind);
  if (!settings.rehearsal_topology.empty()) {
    target_ = ops::tpu_target(settings.rehearsal_topology);
    target_.runs_mosaic = on_tpu_;
    rehearsal_.emplace(pjrt::Plugin::load(settings.rehearsal_plugin), settings.rehearsal_topology);
  }
  target_.has_host_memory = !on_cpu_;
  // A flag that the user has set stays as it is.
  const std::string flags = environment("LIBTPU_INIT_ARGS") + ' ' + environment("XLA_FLAGS") + ' ';
  for (const auto& [name, value] : target_.overlap_options) {
    if (on_tpu_ && flags.find(name + '=') == flags.npos && flags.find(name + ' ') == flags.npos)
      overlap_options_.emplace_back(name, value);
  }
  if (settings.cache_dir.empty()) return;
  // One program compiles to different code for two slices of the same chip. The CPU plugin's
  // topology is only its number of devices, on which no code depends.
  const std::string slice = on_cpu_ ? "" : client.topology();
  std::string identity = str(client.plugin().build(), '\n', client.platform_version(), '\n', kind,
                             '\n', Digest().add(slice).hex(), '\n', processor_features(), '\n',
                             pjrt::compile_options(options_, false, {}), '\n',
                             environment("XLA_FLAGS"), '\n', environment("LIBTPU_INIT_ARGS"), '\n');
  // An entry then also says that this libtpu accepted the program for this chip.
  if (rehearsal_)
    identity += str(rehearsal_->plugin().build(), '\n', settings.rehearsal_topology, '\n');
  cache_.emplace(settings.cache_dir, settings.cache_bytes, identity);
}

std::string Compiler::text_for_plugin(const std::string& text) const {
  return on_cpu_ ? hlo::with_staged_sums(hlo::with_separate_updates(text)) : text;
}

pjrt::LoadedExecutable Compiler::compile_afresh(const Source& source,
                                                const std::string& text) const {
  const LongCompileNotice notice;
  if (rehearsal_) rehearsal_->compile(source.text, tpu_compile_options(source, tpu_options_));
  if (!source.replicas.empty() && !overlap_options_.empty() && !overlap_refused_) {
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
  return client_.compile(text, on_tpu_ ? tpu_compile_options(source, tpu_options_)
                                       : pjrt::compile_options(options_, false, source.replicas));
}

pjrt::LoadedExecutable Compiler::compile_interruptibly(const Source& source,
                                                       const std::string& text) const {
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

std::shared_ptr<const LoadedProgram> Compiler::compile(const Source& source) const {
  if (!dump_dir_.empty())
    graph::write_dump(str(dump_dir_, '/', Digest().add(source.text).hex(), ".mlir"), source.text);
  const std::string text = text_for_plugin(source.text);
  std::string key = text + join(source.replicas);
  if (!source.replicas.empty()) key += pjrt::compile_options(overlap_options_, false, {});
  if (const auto saved = cache_ ? cache_->find(key) : std::nullopt) {
    try {
      auto program = std::make_shared<LoadedProgram>(client_.load(*saved));
      ++stats().disk_cache_hits;
      return program;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a bad entry costs only a compile
    }
  }

  const auto start = std::chrono::steady_clock::now();
  pjrt::LoadedExecutable executable = compile_interruptibly(source, text);
  ++stats().compiles;
  stats().compile_nanoseconds +=
      std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();

  try {
    if (cache_) cache_->store(key, executable.executable().serialize());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): not every plugin can serialise
  }
  return std::make_shared<LoadedProgram>(std::move(executable));
}

std::string Compiler::refusal(const Source& source) const {
  try {
    compile_afresh(source, text_for_plugin(source.text));
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace torch_tpu::runtime
