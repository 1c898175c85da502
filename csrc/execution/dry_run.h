// Records and cuts as usual, but keeps each program's text where it would be compiled and launched.
// It applies to every thread. None of these needs the global lock.
#pragma once

#include "execution/program.h"

namespace torch_tpu::execution {

struct DryRunLog {
  struct Launch {
    std::shared_ptr<const Program> program;
    /// What else is on the device while it runs.
    int64_t other_bytes;
  };

  std::vector<Launch> launches;
  std::vector<hlo::Type> placeholders;  // the reads that got zeros
};

void begin_dry_run(const ops::Target& target);
/// Gives storages their values back.
void end_dry_run();
bool in_dry_run();
/// What has happened since the last call.
DryRunLog take_dry_run_log();

}  // namespace torch_tpu::execution
