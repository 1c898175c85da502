// Lets ops be recorded with no lasting effect, as in a dry run.
//
// Results are phantoms: arrays with a type and no buffer. A storage that existed before gets a
// phantom in place of its value when it is first touched, and its own value back at the end. All of
// this is under the global lock, and applies to every thread.
#pragma once

#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "trace/storage.h"

namespace torch_tpu::trace {

class Snapshot {
 public:
  /// Null if none has been taken. It needs no lock.
  static Snapshot* current();
  static Snapshot& take();
  /// Drops all that has been recorded since, and ends the snapshot.
  static void restore();

  /// Tells one snapshot's traces from another's, and from the real ones, which have 0.
  static uint64_t number() { return current() == nullptr ? 0 : current()->number_; }
  /// What a phantom has in place of a buffer.
  static const std::shared_ptr<const Error>& phantom_error();

  void touch(Storage& storage);
  void note_write(Storage& storage);
  void forget(Storage& storage);
  /// The real value of a storage, if it still has that and it is computed.
  ArrayRef real_value(Storage& storage) const;
  /// What would be on the devices if phantoms had buffers.
  int64_t resident_bytes() const;

  /// Has `undo` run at the end, after those that are added later.
  void on_restore(std::function<void()> undo) { undo_.push_back(std::move(undo)); }

 private:
  struct Saved {
    ArrayRef value;
    std::shared_ptr<const std::vector<std::byte>> staged;
    bool superseded = false;
    bool unchanged = false;
  };

  uint64_t number_ = 0;
  uint64_t last_real_storage_ = 0;
  int64_t valueless_before_ = 0;
  std::unordered_map<Storage*, Saved> saved_;
  std::vector<std::function<void()>> undo_;
};

/// Throws the array's error, if it has one. A phantom has one only after its snapshot.
void check_usable(const Array& array);

}  // namespace torch_tpu::trace
