// What the Python layer has found on this machine and read from the environment.
#pragma once

#include <chrono>
#include <string>

#include "pjrt/plugin.h"

namespace torch_tpu::runtime {

struct Settings {
  std::string plugin;
  pjrt::Options client_options;
  /// What creating the client waits for, in words, and for how long.
  std::string awaited;
  std::chrono::milliseconds timeout{};
  pjrt::Options compile_options, tpu_compile_options;
  /// If set, libtpu (at `rehearsal_plugin`) first compiles every program for this topology.
  std::string rehearsal_topology;
  std::string rehearsal_plugin;
  /// In a job, the process has one device, which answers to the index of every rank on its host.
  int local_rank = 0, local_ranks = 0;
  std::string cache_dir;  // empty for no disk cache
  int64_t cache_bytes = 0;
  std::string dump_dir;
  bool quick_compiles = false;
};

}  // namespace torch_tpu::runtime
