// Turns a call's reads, op and writes into nodes. Nothing here launches.
#pragma once

#include "trace/view.h"

namespace torch_tpu::trace {

/// An op or a copy that is about to be recorded.
struct Call {
  const ops::Operation* operation;  // null for a copy
  uint64_t shapeless_hash;
  std::span<const View> operands, results;
  const Origin& origin;

  int device() const { return results[0].storage->device(); }
  /// The first pending value outside `trace` that it reads.
  Array* foreign_value(const Trace* trace) const;
};

/// Appends nodes to one trace on behalf of one call.
class Recording {
 public:
  Recording(Trace& trace, const Origin& origin);
  const Trace& trace() const { return trace_; }
  size_t start() const { return start_; }
  /// Whether the reads and writes of this view take their offsets from the same scalars.
  bool shares_offsets(const View& view) const;

  /// The caller must take a reference to each result.
  Node& add(std::shared_ptr<const ops::Operation> operation, std::span<Array* const> operands,
            std::span<const Scalar> scalars) const;

  void apply(const std::shared_ptr<const ops::Operation>& operation, const Call& call,
             std::span<const Scalar> scalars) const;
  /// It converts and broadcasts.
  void copy(const View& to, const View& from) const;

  /// A value of the view's shape and dtype.
  ArrayRef read(const View& view) const;

 private:
  /// Converts and broadcasts `value` to the view, and gives the storage its new value.
  void write(const View& view, Array* value) const;
  /// Whether `value` can replace the storage's own with no copy. A step that fails takes a write
  /// back at the node that made its value, which must be new and belong to no other write.
  bool may_share(const Storage& storage, const Array* value) const;
  ArrayRef contents(const View& view) const;

  Trace& trace_;
  const Origin& origin_;
  size_t start_;                           // the position of its first node
  mutable const View* updated_ = nullptr;  // what an in-place op reads and then writes
};

}  // namespace torch_tpu::trace
