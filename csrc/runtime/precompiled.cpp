#include "runtime/precompiled.h"

#include <set>
#include <sstream>

#include "base/digest.h"
#include "base/error.h"
#include "base/policy.h"

namespace torch_tpu::runtime {
namespace {

// In any order. We turn the launch barrier off ourselves, wherever there is a chip.
std::string canonical_flags() {
  std::istringstream given(user_flags());
  std::set<std::string> flags;
  for (std::string flag; given >> flag;) flags.insert(flag);
  flags.erase("--xla_tpu_use_enhanced_launch_barrier=false");
  std::string text;
  for (const std::string& flag : flags) text += flag + ' ';
  return text;
}

}  // namespace

Precompiled::Precompiled(const std::string& folder, int64_t capacity_bytes,
                         const pjrt::Plugin& libtpu, const std::string& chip, std::string slice)
    : cache_(folder, capacity_bytes,
             str("precompiled\n", libtpu.build(), '\n', chip, '\n', canonical_flags(), '\n')),
      slice_(std::move(slice)) {}

std::string Precompiled::key(const Source& source) const {
  const std::string key = source.text + tpu_compile_options(source);
  return key + (source.replicas.empty() ? slice_.substr(0, slice_.find('\n'))
                                        : Digest().add(slice_).hex());
}

bool precompile(const std::string& libtpu, const std::string& name, const std::string& folder,
                const Source& source) {
  const pjrt::Topology topology(pjrt::Plugin::load(libtpu), name);
  const ops::Target target = ops::tpu_target(name);
  const Precompiled entries(folder, policy::kDiskCacheBytes, topology.plugin(), target.chip,
                            topology.serialize());
  if (entries.find(source)) return false;
  const auto compile = [&](pjrt::Options options) {
    return topology.compile(source.text, tpu_compile_options(source, std::move(options)))
        .serialize();
  };
  try {
    entries.store(source,
                  compile(source.replicas.empty() ? pjrt::Options{} : overlap_options(target)));
  } catch (const Error& error) {
    if (source.replicas.empty() || error.kind() == Error::Kind::OutOfMemory) throw;
    entries.store(source, compile({}));  // as the compiler does where those are refused
  }
  require(entries.find(source).has_value(), "a program could not be written to ", folder);
  return true;
}

}  // namespace torch_tpu::runtime
