// XLA's CPU compiler maps three regions of memory for each kernel, and crashes once the process has
// as many as Linux allows. A few hundred programs are enough.
#pragma once

#include <string_view>

namespace torch_tpu::runtime {

/// Whether old programs should be unloaded before `text` is compiled.
bool mappings_run_short(std::string_view text);

}  // namespace torch_tpu::runtime
