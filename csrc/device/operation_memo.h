// The operations that the device makes for itself, each completed once.
#pragma once

#include <mutex>

#include "base/memo.h"
#include "ops/operation.h"
#include "runtime/runtime.h"

namespace torch_tpu::device {

class OperationMemo {
 public:
  explicit OperationMemo(size_t capacity) : known_(capacity) {}

  /// `make` gives the operation that `key` stands for, if that is new.
  std::shared_ptr<const ops::Operation> get(const Digest& key, const auto& make) {
    const std::scoped_lock lock(mutex_);
    auto& found = known_[key];
    if (!found) {
      ops::Operation made = make();
      made.complete(runtime::Runtime::get().target());
      found = std::make_shared<const ops::Operation>(std::move(made));
    }
    return found;
  }

 private:
  std::mutex mutex_;
  Memo<std::shared_ptr<const ops::Operation>> known_;
};

}  // namespace torch_tpu::device
