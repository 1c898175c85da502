// Send and receive. Neither waits, and they may be matched in any order.
//
// The hosts tell each other of a message, and then its elements go between the devices if they can.
#pragma once

#include <atomic>

#include "distributed/links.h"
#include "distributed/work.h"

namespace torch_tpu::distributed {

class Messages {
 public:
  /// With no `links`, all go through the host.
  Messages(std::shared_ptr<Channel> channel, std::shared_ptr<Links> links)
      : channel_(std::move(channel)), links_(std::move(links)) {}

  WorkPointer send(const at::Tensor& x, int to, int tag);
  /// With no source, from any. `x` gets its value when the work is waited for.
  WorkPointer receive(const at::Tensor& x, std::optional<int> from, int tag);

 private:
  std::shared_ptr<Channel> channel_;
  std::shared_ptr<Links> links_;
  std::atomic<int> sent_ = 0;
};

}  // namespace torch_tpu::distributed
