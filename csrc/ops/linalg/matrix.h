// The last two axes of a tensor, as a batch of matrices.
#pragma once

#include <algorithm>

#include "ops/common.h"
#include "ops/linalg/matmul.h"

namespace torch_tpu::ops {

inline Dims batch_of(Value a) { return take(a.dims(), range(a.rank() - 2)); }
inline Value rows_of(Value a) { return iota_like(a, a.rank() - 2); }
inline Value columns_of(Value a) { return iota_like(a, a.rank() - 1); }
inline Value transposed(Value a) { return move_axis(a, a.rank() - 1, a.rank() - 2); }
inline Value adjoint(Value a) { return conj(transposed(a)); }
inline Value lower_part(Value a) { return select(rows_of(a) >= columns_of(a), a, 0); }
inline Value upper_part(Value a) { return select(rows_of(a) <= columns_of(a), a, 0); }
inline Value identity_like(Value a) { return convert(eq(rows_of(a), columns_of(a)), a.dtype()); }
inline Value row(Value a, Value k) { return dynamic_slice_in_dim(a, a.rank() - 2, k, 1); }
inline Value column(Value a, Value k) { return dynamic_slice_in_dim(a, a.rank() - 1, k, 1); }

/// The top left corner, with zeros where that is larger than `a`.
inline Value corner(Value a, int64_t rows, int64_t columns) {
  const Dims high = concat(Dims(a.rank() - 2), {rows - a.size(-2), columns - a.size(-1)});
  return pad(a, 0, Dims(a.rank()), high);
}

inline Value diagonal(Value a) {
  const int64_t size = std::min(a.size(-2), a.size(-1));
  a = corner(a, size, size);
  return reduce_sum(select(eq(rows_of(a), columns_of(a)), a, 0), {a.rank() - 1});
}

inline Value matrices(Value a) {
  require(a.rank() >= 2, "expected at least 2 dimensions");
  accept_only(is_inexact(a.dtype()) && byte_size(a.dtype()) >= 4, "not implemented for ",
              a.dtype());
  return a;
}

/// In full precision, whatever the user has chosen for matmuls.
inline Value matrix_product(Value a, Value b) {
  const Dims batch = range(a.rank() - 2);
  return tensordot(a, b, {{a.rank() - 1}, {a.rank() - 2}, batch, batch}, Precision::Highest,
                   a.dtype());
}

}  // namespace torch_tpu::ops
