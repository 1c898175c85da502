#include "runtime/source.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>

#include "base/policy.h"

namespace torch_tpu::runtime {

// With excess precision, a 16-bit result would depend on where a segment ends.
pjrt::Options common_options() { return {{"xla_allow_excess_precision", false}}; }

std::string tpu_compile_options(const Source& source, pjrt::Options more) {
  std::ranges::copy(common_options(), std::back_inserter(more));
  return pjrt::compile_options(
      more, source.arguments > policy::kMostUntupledArguments, source.replicas,
      source.tier == Tier::Quick ? pjrt::Effort::O1 : pjrt::Effort::Default);
}

std::string user_flags() {
  std::string flags;
  for (const char* name : {"LIBTPU_INIT_ARGS", "XLA_FLAGS"}) {
    const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
    flags += str(value == nullptr ? "" : value, " \n");
  }
  return flags;
}

pjrt::Options overlap_options(const ops::Target& target) {
  const std::string flags = user_flags();
  pjrt::Options options;
  for (const auto& [name, value] : target.overlap_options) {
    if (flags.find(name + '=') == flags.npos && flags.find(name + ' ') == flags.npos)
      options.emplace_back(name, value);
  }
  return options;
}

}  // namespace torch_tpu::runtime
