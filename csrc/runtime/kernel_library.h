// Gives programs the text of the kernels that they call, once those have been seen to work here.
#pragma once

#include <atomic>
#include <mutex>

#include "base/memo.h"
#include "base/policy.h"
#include "hlo/builder.h"
#include "runtime/compiler.h"

namespace torch_tpu::runtime {

/// The Python side. A request is a JSON object that describes one call. No lock may be held.
struct KernelMaker {
  /// Stands for all that makes a kernel's text. It is empty if JAX is not installed.
  std::function<std::string()> identity;
  /// The request with each choice of blocks, the fastest first.
  std::function<std::vector<std::string>(const std::string& request)> with_blocks;
  /// Functions whose names begin with `name`, and of which `<name>_main` is called. It throws
  /// Error.
  std::function<std::string(const std::string& request, const std::string& name)> functions;
  std::function<void(const std::string& message)> warn;
};

KernelMaker& kernel_maker();

enum class KernelMode : uint8_t { Auto, Off, Interpret };

/// It holds for the programs that are made from then on.
std::atomic<KernelMode>& kernel_mode();

/// Whether a program is to run, or only to be priced. Kernels are then neither tried nor
/// interpreted.
enum class Purpose : uint8_t { Run, Price };

class KernelLibrary {
 public:
  KernelLibrary(const pjrt::Client& client, const Compiler& compiler)
      : client_(client), compiler_(compiler) {}

  /// Why no program may use this kind of kernel, or else nothing. The first call tries the kind,
  /// and a fault is thrown as ops::KernelRefused.
  std::string obstacle(const std::string& kind, const ops::Target& target, Purpose purpose);
  /// Turns the calls of kernels that `results` need into calls of functions. It throws
  /// ops::KernelRefused.
  void link(hlo::Builder& builder, const hlo::Values& results, const ops::Target& target,
            Purpose purpose);

 private:
  std::string remembered(const std::string& key, const std::function<std::string()>& find);
  std::string try_kind(const std::string& kind, const ops::Target& target);
  std::string first_that_compiles(const std::vector<std::string>& requests, const std::string& name,
                                  const hlo::Instruction& call, bool compiles) const;

  struct Answer {
    std::string text;
    bool failed = false;
  };

  const pjrt::Client& client_;
  const Compiler& compiler_;
  std::mutex mutex_;
  Memo<Answer> answers_{policy::kKernelTexts};
};

}  // namespace torch_tpu::runtime
