#include "graph/compiler.h"

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <thread>

#include "base/digest.h"
#include "base/error.h"
#include "base/interruption.h"
#include "graph/runtime.h"

namespace torch_tpu::graph {
namespace {

// With excess precision, a 16-bit result would depend on where a cut falls.
const pjrt::Options kCommonOptions{{"xla_allow_excess_precision", false}};

pjrt::Options client_compile_options(const pjrt::Client& client, const Settings& settings) {
  pjrt::Options options = kCommonOptions;
  options.insert(options.end(), settings.compile_options.begin(), settings.compile_options.end());
  // By default the CPU compiler loses NaN in max and min.
  if (client.platform_name() == "cpu") options.emplace_back("xla_cpu_enable_fast_min_max", false);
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
          constexpr std::chrono::seconds kPatience(10);
          if (finished.wait_for(kPatience) == std::future_status::timeout) {
            std::cerr << "torch_tpu: compiling a program, which may take minutes. Later launches "
                         "of it need no compile.\n";
          }
        }) {}
  LongCompileNotice(const LongCompileNotice&) = delete;
  LongCompileNotice& operator=(const LongCompileNotice&) = delete;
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

}  // namespace

std::string tpu_compile_options(const Source& source, pjrt::Options more) {
  constexpr size_t kMostUntupledArguments = 2000;
  more.insert(more.end(), kCommonOptions.begin(), kCommonOptions.end());
  return pjrt::compile_options(more, source.arguments > kMostUntupledArguments, source.replicas);
}

Compiler::Compiler(const pjrt::Client& client, const Settings& settings)
    : client_(client),
      on_tpu_(client.platform_name() == "tpu"),
      options_(on_tpu_ ? kCommonOptions : client_compile_options(client, settings)),
      tpu_options_(settings.tpu_compile_options),
      dump_dir_(settings.dump_dir) {
  std::string identity = str(client.plugin().build(), '\n', client.platform_version(), '\n',
                             client.device_kind(client.devices()[0]), '\n', processor_features(),
                             '\n', pjrt::compile_options(options_, false, {}), '\n',
                             environment("XLA_FLAGS"), '\n', environment("LIBTPU_INIT_ARGS"), '\n');
  target_.uses_eigen = client.platform_name() == "cpu";
  if (on_tpu_) target_ = ops::tpu_target(client.device_kind(client.devices()[0]));
  if (!settings.rehearsal_topology.empty()) {
    target_ = ops::tpu_target(settings.rehearsal_topology);
    target_.runs_mosaic = on_tpu_;
    const pjrt::Plugin& libtpu = pjrt::Plugin::load(settings.rehearsal_plugin);
    rehearsal_.emplace(libtpu, settings.rehearsal_topology);
    // An entry then also says that this libtpu accepted the program for this chip.
    identity += str(libtpu.build(), '\n', settings.rehearsal_topology, '\n');
  }
  if (!settings.cache_dir.empty())
    cache_.emplace(settings.cache_dir, settings.cache_bytes, identity);
}

pjrt::LoadedExecutable Compiler::compile_afresh(const Source& source) const {
  const LongCompileNotice notice;
  if (rehearsal_) rehearsal_->compile(source.text, tpu_compile_options(source, tpu_options_));
  return client_.compile(source.text,
                         on_tpu_ ? tpu_compile_options(source, tpu_options_)
                                 : pjrt::compile_options(options_, false, source.replicas));
}

pjrt::LoadedExecutable Compiler::compile_interruptibly(const Source& source) const {
  if (!interruptible()) return compile_afresh(source);
  auto resumed = interrupted_.extract(source);
  auto job = resumed ? std::move(resumed.mapped())
                     : in_background([=, this] { return compile_afresh(source); });
  try {
    wait_interruptibly(job);
  } catch (...) {
    interrupted_.emplace(source, std::move(job));
    throw;
  }
  return job.get();
}

pjrt::LoadedExecutable Compiler::compile(const Source& source) const {
  if (!dump_dir_.empty()) dump(source.text);
  const std::string key = source.text + join(source.replicas);
  if (const auto saved = cache_ ? cache_->find(key) : std::nullopt) {
    try {
      pjrt::LoadedExecutable executable = client_.load(*saved);
      ++stats().disk_cache_hits;
      return executable;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a bad entry costs only a compile
    }
  }

  const auto start = std::chrono::steady_clock::now();
  pjrt::LoadedExecutable executable = compile_interruptibly(source);
  ++stats().compiles;
  stats().compile_nanoseconds +=
      std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();

  try {
    if (cache_) cache_->store(key, executable.executable().serialize());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): not every plugin can serialise
  }
  return executable;
}

bool Compiler::accepts(const std::string& text) const {
  try {
    compile_afresh({text});
    return true;
  } catch (const Error&) {
    return false;
  }
}

void Compiler::dump(const std::string& text) const {
  std::error_code ignored;
  std::filesystem::create_directories(dump_dir_, ignored);
  const std::string path = str(dump_dir_, '/', Digest().add(text).hex(), ".mlir");
  std::ofstream file(path);
  require(static_cast<bool>(file << text << std::flush), "TORCH_TPU_DUMP_DIR: cannot write ", path);
}

}  // namespace torch_tpu::graph
