// A plugin's own trace of its devices, which XProf and TensorBoard show.
#pragma once

#include <memory>
#include <string>

#include "pjrt/plugin.h"
#include "pjrt/profiler_extension.h"

namespace torch_tpu::pjrt {

class Profiler {
 public:
  /// Null if the plugin has none.
  static std::unique_ptr<Profiler> start(const Plugin& plugin);

  explicit Profiler(const ProfilerApi& api);
  Profiler(Profiler&&) = delete;
  ~Profiler();

  /// Gives a serialised XSpace.
  std::string stop();

 private:
  void check(ProfilerApi::Failure* failure) const;

  const ProfilerApi& api_;
  ProfilerApi::SessionArgs session_;
};

}  // namespace torch_tpu::pjrt
