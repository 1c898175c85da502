#include "bounds/padding.h"

#include <cstring>

#include "hlo/ops.h"

namespace torch_tpu::bounds {
namespace {

using hlo::Dims;

// Calls `copy(in the buffer, in the array, count)` for each run of elements that both keep
// together.
void for_each_run(const Padding& padding, const auto& copy) {
  int64_t rank = std::ssize(padding.lengths);
  int64_t inner = 1;
  while (rank > 0 && padding.lengths[rank - 1] == padding.bounds[rank - 1]) {
    inner *= padding.lengths[--rank];
  }
  const int64_t run = rank == 0 ? inner : inner * padding.lengths[rank - 1];
  const int64_t total = hlo::product(padding.lengths);
  for (int64_t done = 0; done < total; done += run) {
    int64_t place = 0;
    int64_t stride = inner;
    int64_t rest = done / inner;
    for (int64_t axis = rank - 1; axis >= 0; --axis) {
      place += rest % padding.lengths[axis] * stride;
      rest /= padding.lengths[axis];
      stride *= padding.bounds[axis];
    }
    copy(place, done, run);
  }
}

}  // namespace

void Padding::strip(std::span<const std::byte> buffer, std::span<std::byte> array) const {
  if (array.empty()) return;
  const int64_t size = std::ssize(array) / hlo::product(lengths);
  for_each_run(*this, [&](int64_t from, int64_t to, int64_t count) {
    std::memcpy(&array[to * size], &buffer[from * size], count * size);
  });
}

std::vector<std::byte> Padding::apply(hlo::DType dtype, std::span<const std::byte> array) const {
  const int64_t size = byte_size(dtype);
  std::vector buffer(hlo::product(bounds) * size,
                     dtype == hlo::DType::Bool ? std::byte{1} : std::byte{0xff});
  for_each_run(*this, [&](int64_t to, int64_t from, int64_t count) {
    std::memcpy(&buffer[to * size], &array[from * size], count * size);
  });
  return buffer;
}

hlo::Value resize(hlo::Value x, const Dims& dims) {
  if (x.dims() == dims) return x;
  const Dims none(x.rank());
  Dims kept = dims;
  Dims added = dims;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    kept[axis] = std::min(dims[axis], x.size(axis));
    added[axis] -= kept[axis];
  }
  const hlo::Term junk =
      is_inexact(x.dtype()) ? hlo::Term(std::numeric_limits<double>::quiet_NaN()) : -1;
  return pad(slice(x, none, kept), junk, none, added);
}

std::string repadding_program(hlo::DType dtype, const Padding& from, const Padding& to) {
  hlo::Builder builder;
  hlo::Value x = builder.parameter({dtype, from.bounds});
  if (from.lengths != to.lengths) x = reshape(resize(x, from.lengths), to.lengths);
  return builder.text({resize(x, to.bounds)});
}

}  // namespace torch_tpu::bounds
