// Records and cuts as usual, but keeps each program's text where it would be compiled and launched.
// A read that cannot be answered exactly is reported as a "placeholder" event.
// It applies to every thread. None of these needs the global lock.
#pragma once

#include "execution/program.h"

namespace torch_tpu::execution {

struct DryLaunch {
  Source source;
  /// What else is on the device while it runs.
  int64_t other_bytes;
  /// The storages of its first arguments and results, by their ids. 0 is none.
  std::vector<uint64_t> reads, writes;
};

void begin_dry_run(const ops::Target& target);
/// The same, with the very programs of a real run: padded ones too, and parts. It keeps each once.
void begin_planning(const ops::Target& target);
/// Gives storages their values back.
void end_dry_run();
bool in_dry_run();
/// This one does need it.
bool is_planning();
/// Those since the last call.
std::vector<DryLaunch> take_dry_launches();
std::vector<Source> take_planned_programs();

}  // namespace torch_tpu::execution
