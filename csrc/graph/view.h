// Reading and writing a storage through sizes, strides and an offset.
#pragma once

#include <span>

#include "graph/storage.h"

namespace torch_tpu::graph {

struct View {
  Storage* storage;
  hlo::DType dtype;
  std::span<const int64_t> sizes, strides;
  int64_t offset = 0;
  bool conjugate = false;
  bool negative = false;
  bool parameter = false;  // a leaf that autograd is recording a use of

  int64_t numel() const { return hlo::product(sizes); }
  bool contiguous() const;
  /// Throws if it reaches past its storage, which may have been resized under it.
  void check_bounds() const;
  /// Whether it reaches each byte of its storage once.
  bool whole() const;
  void sort_outermost_first(hlo::Dims& axes) const;
  /// The type of a value that holds a whole view's elements in the storage's order.
  hlo::Type stored_type() const;
};

/// Appends nodes to one trace on behalf of one call.
class Recording {
 public:
  Recording(Trace& trace, const Origin& origin);

  /// The caller must take a reference to each result.
  Node& add(std::shared_ptr<const ops::Operation> operation, std::span<Array* const> operands,
            std::span<const Scalar> scalars) const;

  /// A value of the view's shape and dtype.
  ArrayRef read(const View& view) const;
  /// Converts and broadcasts `value` to the view, and gives the storage its new value.
  void write(const View& view, Array* value) const;
  /// Whether `value` can replace the storage's own with no copy. A step that fails takes a write
  /// back at the node that made its value, which must be new and belong to no other write.
  bool may_share(const Storage& storage, const Array* value) const;

 private:
  ArrayRef contents(const View& view) const;

  Trace& trace_;
  const Origin& origin_;
  size_t start_;  // the position of its first node
};

}  // namespace torch_tpu::graph
