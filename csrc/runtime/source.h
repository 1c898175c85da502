// A program's text, and the options with which libtpu compiles it.
#pragma once

#include <string>

#include "hlo/type.h"
#include "ops/target.h"
#include "pjrt/client.h"

namespace torch_tpu::runtime {

enum class Tier : uint8_t { Final, Quick };

struct Source {
  std::string text;
  size_t arguments = 0;
  hlo::Dims replicas;  // the ids of their devices, if it has collectives
  Tier tier = Tier::Final;

  auto operator<=>(const Source&) const = default;
};

/// Those of every plugin.
pjrt::Options common_options();
std::string tpu_compile_options(const Source& source, pjrt::Options more = {});

/// What the environment passes to libtpu and to XLA.
std::string user_flags();
/// Those that overlap collectives with compute, less any that the user has set.
pjrt::Options overlap_options(const ops::Target& target);

}  // namespace torch_tpu::runtime
