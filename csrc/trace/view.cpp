#include "trace/view.h"

#include <algorithm>

namespace torch_tpu::trace {

bool View::contiguous() const {
  int64_t expected = 1;
  for (size_t axis = sizes.size(); axis-- > 0; expected *= sizes[axis]) {
    if (sizes[axis] != 1 && strides[axis] != expected) return false;
  }
  return true;
}

void View::check_bounds() const {
  int64_t last = offset;
  for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
  require((last + 1) * byte_size(dtype) <= storage->bytes(), "a tensor of shape ", sizes,
          " is out of bounds for its storage of ", storage->bytes(), " bytes");
}

bool View::whole() const {
  if (offset != 0 || numel() * byte_size(dtype) != storage->bytes()) return false;
  if (contiguous()) return true;
  for (int64_t expected = 1; expected < numel();) {
    size_t axis = 0;
    while (axis < sizes.size() && (sizes[axis] == 1 || strides[axis] != expected)) ++axis;
    if (axis == sizes.size()) return false;
    expected *= sizes[axis];
  }
  return true;
}

void View::sort_outermost_first(hlo::Dims& axes) const {
  std::ranges::sort(axes, {}, [&](int64_t axis) { return std::pair(-strides[axis], axis); });
}

hlo::Type View::stored_type() const {
  const hlo::Dims dims(sizes.begin(), sizes.end());
  if (contiguous()) return {dtype, dims};
  hlo::Dims order = hlo::range(std::ssize(sizes));
  sort_outermost_first(order);
  return {dtype, hlo::take(dims, order)};
}

}  // namespace torch_tpu::trace
