#include "execution/mask_counts.h"

#include "runtime/lock.h"
#include "trace/capture.h"
#include "trace/snapshot.h"

namespace torch_tpu::execution {

int64_t count_once(const trace::View& mask, const std::function<int64_t()>& read) {
  if (trace::Capture::current() != nullptr) return read();
  // What a dry run reads may be a placeholder.
  Digest key = Digest().add(trace::Snapshot::number()).add(static_cast<uint64_t>(mask.dtype));
  key.add(mask.offset).add(mask.sizes).add(mask.strides);
  runtime::Lock lock = runtime::global_lock();
  const trace::ArrayRef value(mask.storage->value());
  if (value && value->count && value->count->view == key) return value->count->nonzero;
  int64_t count = 0;
  {
    const runtime::Unlocked unlocked(lock);
    count = read();
  }
  if (value && value.get() == mask.storage->value())
    value->count = std::make_unique<trace::Array::Count>(key, count);
  return count;
}

}  // namespace torch_tpu::execution
