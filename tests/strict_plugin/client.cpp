#include "strict_plugin/client.h"

#include <algorithm>
#include <map>

#include "strict_plugin/settings.h"

namespace torch_tpu::strict {

const pjrt::Client& cpu_client(int64_t devices) {
  static std::mutex mutex;
  static auto& clients = *new std::map<int64_t, pjrt::Client>;
  const std::scoped_lock lock(mutex);
  return clients
      .try_emplace(devices, pjrt::Plugin::load(CPU_PLUGIN),
                   pjrt::Options{{"cpu_device_count", devices}})
      .first->second;
}

PJRT_Device* Device::inner() const { return client.inner.devices()[place]; }

Allocation::Allocation(Device& device, int64_t bytes) : device_(device), bytes_(bytes) {
  require<Error::Kind::OutOfMemory>(!told_to_fail("allocation"),
                                    "RESOURCE_EXHAUSTED: as STRICT_PLUGIN_FAIL asks");
  const std::scoped_lock lock(device.mutex);
  const int64_t free = device.client.memory_limit - device.bytes_in_use;
  require<Error::Kind::OutOfMemory>(bytes <= free, "RESOURCE_EXHAUSTED: cannot allocate ", bytes,
                                    " bytes of hbm, of which ", free, " are free");
  device.bytes_in_use += bytes;
  device.peak_bytes = std::max(device.peak_bytes, device.bytes_in_use);
}

Allocation::~Allocation() {
  const std::scoped_lock lock(device_.mutex);
  device_.bytes_in_use -= bytes_;
}

Client& Client::create() {
  static std::mutex mutex;
  static Client* client = nullptr;
  const std::scoped_lock lock(mutex);
  require(client == nullptr, "The TPU is already in use by another client of this process");
  client = new Client;
  for (int64_t i = 0; i < client->host.local_devices(); ++i) {
    const int64_t place = client->host.first_place() + i;
    const int64_t id = client->topology.other_order(place);
    Device& device = client->devices.emplace_back(*client, place, id, client->topology.coords(id));
    const std::string_view name = "coords";
    device.attribute = {.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                        .name = name.data(),
                        .name_size = name.size(),
                        .type = PJRT_NamedValue_kInt64List,
                        .int64_array_value = device.coords.data(),
                        .value_size = device.coords.size()};
  }
  return *client;
}

}  // namespace torch_tpu::strict
