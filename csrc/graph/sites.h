// The lines of the user's code that ops came from. They are numbered from 1, and 0 is none.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace torch_tpu::graph {

uint32_t add_site(std::string label);
std::string site_label(uint32_t site);

/// Whether a program's instructions are named after their sites.
std::atomic<bool>& sites_in_programs();

}  // namespace torch_tpu::graph
