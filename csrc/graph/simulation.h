// Records and cuts as usual, but keeps each program's text where it would be compiled and launched.
//
// Results are phantoms: arrays with a type and no buffer. A storage that existed before gets a
// phantom in place of its value when it is first touched, and its own value back at the end. All of
// this is under the graph's lock, and applies to every thread.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "graph/program.h"
#include "graph/storage.h"

namespace torch_tpu::graph {

class Simulation {
 public:
  struct Launch {
    std::shared_ptr<const Program> program;
    /// What else is on the device while it runs.
    int64_t other_bytes;
  };

  /// What has happened since the last `take_log`.
  struct Log {
    std::vector<Launch> launches;
    std::vector<hlo::Type> placeholders;  // the reads that got zeros
  };

  /// Null outside a simulation.
  static Simulation* current();
  static void begin(const ops::Target& target);
  static void end();

  /// Tells one simulation's traces from another's, and from the real ones, which have 0.
  static uint64_t number() { return current() == nullptr ? 0 : current()->number_; }

  void touch(Storage& storage);
  void note_write(Storage& storage);
  void forget(Storage& storage);
  /// The real value of a storage, if it still has that and it is computed.
  ArrayRef real_value(Storage& storage) const;

  const ops::Target& target() const { return target_; }
  ProgramCache& programs() { return programs_; }
  void launch(std::shared_ptr<const Program> program, const Cut& cut);
  void note_placeholder(const hlo::Type& type) { log_.placeholders.push_back(type); }
  Log take_log() { return std::exchange(log_, {}); }

  /// Has `undo` run at the end, after those that are added later.
  void on_end(std::function<void()> undo) { undo_.push_back(std::move(undo)); }

 private:
  struct Saved {
    ArrayRef value;
    std::shared_ptr<const std::vector<std::byte>> staged;
    bool superseded = false;
    bool unchanged = false;
  };

  ops::Target target_;
  uint64_t number_ = 0;
  uint64_t last_real_storage_ = 0;
  int64_t valueless_before_ = 0;
  std::unordered_map<Storage*, Saved> saved_;
  ProgramCache programs_;
  Log log_;
  std::vector<std::function<void()>> undo_;
};

/// Throws the array's error, if it has one. A phantom has one only outside a simulation.
void check_usable(const Array& array);

}  // namespace torch_tpu::graph
