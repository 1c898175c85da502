#include "strict_plugin/topology.h"

#include "strict_plugin/settings.h"

namespace torch_tpu::strict {

const Chip& chip_named(std::string_view name) {
  constexpr int64_t kGiB = int64_t{1} << 30;
  static constexpr std::array kChips{
      Chip{"v4", "v4", "TPU v4", 32 * kGiB}, Chip{"v5e", "v5e", "TPU v5 lite", 16 * kGiB},
      Chip{"v5p", "v5p", "TPU v5", 95 * kGiB}, Chip{"v6e", "v6e", "TPU v6 lite", 32 * kGiB},
      Chip{"v7", "tpu7x", "TPU7x", 96 * kGiB, 2}};
  for (const Chip& chip : kChips) {
    if (name == chip.name || name == chip.topology_name) return chip;
  }
  fail("the strict plugin knows no chip named '", name, '\'');
}

Topology Topology::named(std::string_view name) {
  const auto parts = split(name, ":");
  require(parts.size() == 2, '\'', name, "' is not a topology's name");
  const Chip& chip = chip_named(parts[0]);
  return {chip, std::string(parts[1]), product_of(parts[1], "x") * chip.devices};
}

std::string Topology::name() const { return str(chip.topology_name, ':', shape); }

std::string Topology::layout() const {
  std::vector<int64_t> axes;
  for (std::string_view length : split(shape, "x")) {
    if (length != "1") axes.push_back(product_of(length, "x"));
  }
  // One host's chips stand in two rows.
  if (const int64_t chips = devices / chip.devices; axes.size() == 1 && chips % 4 == 0)
    axes = {2, chips / 2};
  return str(chip.topology_name, axes);
}

int64_t Topology::memory_limit() const {
  return number_setting("STRICT_PLUGIN_MEMORY", chip.memory_bytes);
}

int64_t Topology::other_order(int64_t number) const {
  require(number >= 0 && number < devices, "the slice ", name(), " has no device ", number);
  return devices - 1 - number;
}

std::array<int64_t, 3> Topology::coords(int64_t id) const {
  std::array<int64_t, 3> found{};
  int64_t rest = id / chip.devices;
  const auto lengths = split(shape, "x");  // a fourth counts a chip's devices
  for (size_t axis = 0; axis < std::min(found.size(), lengths.size()); ++axis) {
    found.at(axis) = rest % product_of(lengths[axis], "x");
    rest /= product_of(lengths[axis], "x");
  }
  return found;
}

}  // namespace torch_tpu::strict
