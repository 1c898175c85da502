// The device's side of a PyTorch storage: one immutable value, which a write replaces.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "trace/node.h"

namespace torch_tpu::trace {

/// Construction and destruction happen without the global lock, and everything else with it.
class Storage {
 public:
  Storage(int device, int64_t bytes);
  Storage(Storage&&) = delete;
  ~Storage();

  int device() const { return device_; }
  int64_t bytes() const { return bytes_; }
  uint64_t id() const { return id_; }
  static uint64_t last_id();

  /// Null until the first write. The value's row-major bytes are the storage's; its shape and dtype
  /// are those that produced it, and after a resize it may be shorter or longer than the storage.
  Array* value() const { return value_; }
  bool pending() const { return value_ != nullptr && value_->pending(); }
  void assign(Array* value);
  void share(const Storage& other);
  void resize(int64_t bytes);

  /// Whether it has outlived a segment or came from the host, as weights do and activations do not.
  bool long_lived() { return long_lived_ = long_lived_ || (value_ != nullptr && !pending()); }

  /// Whether autograd has recorded a use of it as a leaf.
  bool is_parameter = false;

  /// The sizes that `torch.empty` was given, if they are to shape a value that is written in parts.
  hlo::Dims allocated_as;

  /// Whether it has ever been emptied, as that of a gathered weight is after each use.
  bool was_freed = false;
  /// The copy of its present value in the host's memory, if there is one.
  std::weak_ptr<Storage> offloaded;

  /// Bytes from the host, in place of a value, that wait for a view to say what type they have.
  std::shared_ptr<const std::vector<std::byte>> staged;

 private:
  void let_go(Array* value);

  int device_;
  int64_t bytes_;
  uint64_t id_;
  Array* value_ = nullptr;
  bool long_lived_ = false;
};

}  // namespace torch_tpu::trace
