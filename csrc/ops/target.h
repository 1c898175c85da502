// What differs between the compilers that we write for. Lowerings read these fields, and never a
// platform's name.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "hlo/type.h"

namespace torch_tpu::ops {

struct Target {
  /// Whether dot_general and convolution take 64-bit integers.
  bool has_int64_contractions = true;
  bool has_complex128_fft = true;
  /// Whether float64 has IEEE's range. A pair of float32 has float32's.
  bool has_float64_range = true;
  /// Whether float32 division is correctly rounded, and remainders and powers of two are exact.
  bool rounds_correctly = false;
  /// The fewest channels that a convolution of more than one pass may have. With fewer, libtpu's
  /// compile did not finish.
  int64_t fewest_precise_channels = 1;
  /// Whether float32 products cost more at a higher precision.
  bool precision_costs = false;
  /// Whether it has a matrix unit: products are cheap beside passes over memory, elementwise work
  /// fuses into them, and they take rows in tiles of 8.
  bool has_matrix_unit = false;
  /// Whether rounding an activation to halve its traffic is worth a fusion of its own.
  bool is_short_of_bandwidth = false;
  /// Whether products may go to Eigen's kernels, which are very slow for a few shapes.
  bool uses_eigen = true;
  /// Whether select_and_scatter may visit a window out of order, and so choose another of equals.
  bool reorders_windows = false;
  /// Whether the text may reach XLA's CPU compiler without `hlo::with_separate_updates`.
  bool overwrites_early = false;
  /// Whether it takes Pallas kernels as they are. Elsewhere they are interpreted.
  bool runs_mosaic = false;
  /// Whether a program can keep values in its host's memory. The CPU has no other.
  bool has_host_memory = false;
  /// The first of its chip's names, which chooses a kernel's blocks. Empty if it is unknown.
  std::string chip;
  /// The compiler's options for a program with collectives.
  std::map<std::string, std::string> overlap_options;

  /// The type whose largest and smallest numbers `dtype` has here.
  constexpr hlo::DType range_of(hlo::DType dtype) const {
    return dtype == hlo::DType::F64 && !has_float64_range ? hlo::DType::F32 : dtype;
  }
};

/// What lowerings need of a row of torch_tpu_autoload/chips.py.
struct Chip {
  std::vector<std::string> names;
  bool is_short_of_bandwidth;
  std::map<std::string, std::string> overlap_options;
};

/// It is filled at import, and only read from then on.
std::vector<Chip>& known_chips();

/// `name` is a device's kind or a topology's: "TPU v5 lite" or "v5e:2x2", say. It is the first chip
/// of which it holds a name.
Target tpu_target(std::string_view name);

}  // namespace torch_tpu::ops
