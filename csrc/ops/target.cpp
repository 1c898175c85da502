#include "ops/target.h"

#include <algorithm>

namespace torch_tpu::ops {

std::vector<Chip>& known_chips() {
  static auto& chips = *new std::vector<Chip>;
  return chips;
}

Target tpu_target(std::string_view name) {
  const auto chip = std::ranges::find_if(known_chips(), [&](const Chip& each) {
    return std::ranges::any_of(
        each.names, [&](const std::string& part) { return name.find(part) != name.npos; });
  });
  return {
      .has_int64_contractions = false,
      .has_complex128_fft = false,
      .has_float64_range = false,
      .fewest_precise_channels = 8,
      .precision_costs = true,
      .has_matrix_unit = true,
      .is_short_of_bandwidth = chip != known_chips().end() && chip->is_short_of_bandwidth,
      .uses_eigen = false,
      .runs_mosaic = true,
      .has_host_memory = true,
      .chip = chip == known_chips().end() ? "" : chip->names[0],
      .overlap_options =
          chip == known_chips().end() ? Chip{}.overlap_options : chip->overlap_options,
  };
}

}  // namespace torch_tpu::ops
