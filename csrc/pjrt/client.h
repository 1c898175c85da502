// The two ways to reach a compiler: a client, which has devices, and a topology, which has none.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "pjrt/executable.h"

namespace torch_tpu::pjrt {

/// ExecutableBuildOptionsProto's optimization_level.
enum class Effort : uint8_t { Default = 0, O1 = 19 };

/// A serialised CompileOptionsProto with a replica on each device of these ids, or with none for a
/// program that runs on any one device. `overrides` are XLA's options by name.
std::string compile_options(const Options& overrides, bool tupled_arguments,
                            std::span<const int64_t> replicas, Effort effort = Effort::Default);

/// Row-major elements to upload.
struct HostData {
  const void* data;
  /// If there is one, the upload keeps it until `data` has been read, and does not wait for that.
  /// It is released on a thread of the plugin, so it must need neither the GIL nor the graph's
  /// lock.
  std::shared_ptr<const void> owner;

  template <typename T>
  static HostData of(std::vector<T> elements) {
    auto owned = std::make_shared<const std::vector<T>>(std::move(elements));
    return {owned->data(), owned};
  }
};

/// Lives as long as the process, since buffers may be released at any point of its exit.
class Client {
 public:
  Client(const Plugin& plugin, const Options& options);

  const Plugin& plugin() const { return plugin_; }
  std::string platform_name() const;
  std::string platform_version() const;
  /// Tells one slice from another, in all of its processes alike. Its first line has the number
  /// of devices, and the rest is not text.
  std::string topology() const;
  std::span<PJRT_Device* const> devices() const { return devices_; }
  std::string device_kind(PJRT_Device* device) const;
  /// Its number among the devices of all processes.
  int device_id(PJRT_Device* device) const;
  /// Its chip's coordinates in the slice. None, if the plugin does not say.
  std::vector<int64_t> device_coords(PJRT_Device* device) const;
  struct Memory {
    int64_t in_use = 0;
    std::optional<int64_t> limit;
  };
  /// Nothing in use and no limit, if the plugin does not say.
  Memory memory(PJRT_Device* device) const;

  LoadedExecutable compile(std::string_view stablehlo, std::string_view options) const;
  LoadedExecutable load(std::string_view serialized) const;

  /// A source with no owner may be changed as soon as this returns.
  Buffer upload(PJRT_Device* device, const HostData& source, PJRT_Buffer_Type type,
                std::span<const int64_t> dims) const;

 private:
  const Plugin& plugin_;
  PJRT_Client* client_;
  std::span<PJRT_Device* const> devices_;
};

class Topology : public Handle<PJRT_TopologyDescription> {
 public:
  /// `name` is the plugin's, such as "v5e:2x2".
  Topology(const Plugin& plugin, std::string_view name);

  /// As Client::topology.
  std::string serialize() const;
  Executable compile(std::string_view stablehlo, std::string_view options) const;
};

}  // namespace torch_tpu::pjrt
