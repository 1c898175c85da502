// Device memory. To its users a buffer is column-major and padded to tiles, and has no address.
#pragma once

#include <atomic>
#include <span>

#include "strict_plugin/client.h"

namespace torch_tpu::strict {

struct Shape {
  PJRT_Buffer_Type type;
  std::vector<int64_t> dims;

  int64_t element_bytes() const;
  int64_t bytes() const;
  /// In tiles of 8 by 128, along the two axes that waste least.
  int64_t device_bytes() const;
  std::vector<int64_t> minor_to_major() const;
};

/// What a buffer holds, which lives as long as any work needs it.
class Contents {
 public:
  /// `fill` runs when the value is first needed.
  explicit Contents(std::function<pjrt::Buffer()> fill) : fill_(std::move(fill)) {}
  explicit Contents(pjrt::Buffer value) : value_(std::move(value)) {}

  const pjrt::Buffer& value();
  bool filled();

  std::shared_ptr<Allocation> memory;
  /// Known at once, so that later work can take it on, but reported only by events.
  Outcome failure;

 private:
  std::mutex mutex_;
  std::function<pjrt::Buffer()> fill_;
  pjrt::Buffer value_;
};

class Buffer {
 public:
  Buffer(Device& device, Shape shape, std::shared_ptr<Contents> contents,
         std::shared_ptr<Signal> ready)
      : device(device),
        shape(std::move(shape)),
        ready(std::move(ready)),
        contents_(std::move(contents)) {}

  /// Unless the source lasts `only_during_call`, it is read just before the buffer is needed.
  static std::unique_ptr<Buffer> upload(Device& device, const Shape& shape, const void* source,
                                        bool only_during_call);

  /// Writes `destination` just before the signal completes.
  std::shared_ptr<Signal> copy_to_host(std::span<std::byte> destination,
                                       std::vector<int64_t> minor_to_major) const;
  std::unique_ptr<Buffer> copy_to(Device& other) const;

  /// Throws if it has been donated or deleted.
  std::shared_ptr<Contents> contents() const;
  bool deleted() const { return contents_.load() == nullptr; }
  void release() { contents_.store({}); }

  Device& device;
  const Shape shape;
  const std::shared_ptr<Signal> ready;
  bool is_on_host = false;

 private:
  std::atomic<std::shared_ptr<Contents>> contents_;
};

}  // namespace torch_tpu::strict
