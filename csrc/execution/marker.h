// A point in a device's work, which is what a PyTorch event records.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "execution/launch.h"
#include "runtime/queue.h"

namespace torch_tpu::execution {

/// Each function takes the global lock itself.
class Marker {
 public:
  /// Follows all that has been recorded on `device`. Only a timed marker launches that at once.
  Marker(int device, bool timed);

  /// Both launch the work before the marker, which would otherwise never finish.
  bool reached();
  void wait();

  /// Of two timed markers that have been reached.
  double milliseconds_until(Marker& later);

 private:
  Queue::Completion launch();

  int device_;
  std::vector<std::pair<std::weak_ptr<Trace>, size_t>> ends_;
  Queue::Completion completion_;
};

}  // namespace torch_tpu::execution
