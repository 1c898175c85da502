// Chips and slices.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace torch_tpu::strict {

struct Chip {
  std::string_view name, topology_name, kind;
  int64_t memory_bytes;  // of one device
  int64_t devices = 1;
};

/// By our name for it, or by libtpu's.
const Chip& chip_named(std::string_view name);

struct Topology {
  /// From a name such as "v5e:2x2".
  static Topology named(std::string_view name);

  std::string name() const;
  /// The same for all names of one slice.
  std::string layout() const;
  int64_t memory_limit() const;
  /// The id of the device at each place of the slice, and the place of each id. Ids run backwards.
  int64_t other_order(int64_t number) const;
  /// Those of the chip of a device. The first changes fastest with its id.
  std::array<int64_t, 3> coords(int64_t id) const;

  const Chip& chip;
  std::string shape;
  int64_t devices;
};

}  // namespace torch_tpu::strict
