// Executables that libtpu has compiled on a machine with no chip, in the disk cache's folder.
//
// That machine knows less of the TPU's host than the cache's own keys hold: only the build of
// libtpu, its flags, the kind of chip and the number of devices. A program with collectives also
// needs the very same topology.
#pragma once

#include "runtime/disk_cache.h"
#include "runtime/source.h"

namespace torch_tpu::runtime {

class Precompiled {
 public:
  /// `slice` is as pjrt::Client::topology gives it.
  Precompiled(const std::string& folder, int64_t capacity_bytes, const pjrt::Plugin& libtpu,
              const std::string& chip, std::string slice);

  std::optional<std::string> find(const Source& source) const { return cache_.find(key(source)); }
  void store(const Source& source, const std::string& executable) const {
    cache_.store(key(source), executable);
  }

 private:
  std::string key(const Source& source) const;

  DiskCache cache_;
  std::string slice_;
};

/// Has libtpu compile for that topology, unless the folder has the program. It says whether it did.
bool precompile(const std::string& libtpu, const std::string& topology, const std::string& folder,
                const Source& source);

}  // namespace torch_tpu::runtime
