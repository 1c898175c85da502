// Singular values and Hermitian eigenvalues, by one-sided Jacobi rotations (Hestenes, 1958).
#include <limits>

#include "ops/linalg/matrix.h"

namespace torch_tpu::ops {
namespace {

Value column_sums(Value a) {
  return reshape(reduce_sum(a, {a.rank() - 2}), kept_dims(a.dims(), {a.rank() - 2}));
}
Value column_norms(Value a) { return sqrt(column_sums(real(conj(a) * a))); }
Value columns(Value a, int64_t first, int64_t last) {
  return slice_in_dim(a, a.rank() - 1, first, last);
}
Value scaled(Value a, Value factor) { return a * convert(factor, a.dtype()); }

// [..., 1, 1]. Dividing by it keeps squares from overflowing.
Value largest_entry(Value a) {
  const Dims axes{a.rank() - 2, a.rank() - 1};
  const Value largest = reshape(reduce_max(abs(a), axes), kept_dims(a.dims(), axes));
  return select(eq(largest, 0), 1, largest);
}

// Makes each column of `left` orthogonal to that of `right` in their first `size` rows. Also says
// whether any pair was not so already.
Values rotate(Value left, Value right, int64_t size) {
  const Value a = slice_in_dim(left, left.rank() - 2, 0, size);
  const Value b = slice_in_dim(right, left.rank() - 2, 0, size);
  const Value overlap = column_sums(conj(a) * b);
  const Value first = column_norms(a);
  const Value second = column_norms(b);
  const double rounding = first.dtype() == DType::F32 ? std::numeric_limits<float>::epsilon()
                                                      : std::numeric_limits<double>::epsilon();
  const Value needed = abs(overlap) > first * second * rounding;
  const Value cotangent =
      (second - first) * (second + first) / (2 * abs(overlap));  // of twice the angle
  const Value slope = 1 / (abs(cotangent) + sqrt(1 + cotangent * cotangent));
  const Value tangent = select(needed, select(cotangent < 0, -slope, slope), 0);
  const Value cosine = 1 / sqrt(1 + tangent * tangent);
  const Value sine = scaled(select(needed, sign(overlap), 0), tangent * cosine);
  // As a correction, so that the rounding of a cosine near 1 does not make the columns drift in
  // length.
  const Value shrink = tangent * tangent * cosine * cosine / (1 + cosine);
  return {left - (scaled(left, shrink) + conj(sine) * right),
          right - (scaled(right, shrink) - sine * left),
          any(abs(overlap) > 4 * rounding * first * second, range(overlap.rank()))};
}

// A unitary V such that the columns of `a` V are orthogonal, for a square `a`.
Value orthogonalizer(Value a) {
  constexpr int kMostSweeps = 40;
  const int64_t size = a.size(-1);
  const int64_t half = (size + 1) / 2;
  const int64_t axis = a.rank() - 1;
  const Value stacked = corner(concatenate({a, identity_like(a)}, axis - 1), 2 * size, 2 * half);
  const Value yes = constant(a.builder(), DType::Bool, true);
  // In a sweep each column meets every other, as in a round-robin tournament, and comes back to its
  // place.
  const auto round = [&](Value /*i*/, const Values& s) {
    const Values next = rotate(s[0], s[1], size);
    if (half == 1) return Values{next[0], next[1], s[2] | next[2]};
    return Values{
        concatenate({columns(next[0], 0, 1), columns(next[1], 0, 1), columns(next[0], 1, half - 1)},
                    axis),
        concatenate({columns(next[1], 1, half), columns(next[0], half - 1, half)}, axis),
        s[2] | next[2]};
  };
  const Values last = while_loop(
      {columns(stacked, 0, half), columns(stacked, half, 2 * half), yes,
       constant(a.builder(), DType::I32, 0)},
      [](const Values& s) { return s[2] & (s[3] < kMostSweeps); },
      [&](const Values& s) {
        Values next = for_loop((2 * half) - 1, {s[0], s[1], ~yes}, round);
        next.push_back(s[3] + 1);
        return next;
      });
  const Value v = columns(
      slice_in_dim(concatenate({last[0], last[1]}, axis), axis - 1, size, 2 * size), 0, size);
  // One Newton-Schulz step takes out the rounding that the rotations have gathered.
  return v + matrix_product(v, identity_like(v) - matrix_product(adjoint(v), v)) / 2;
}

// The rising `keys` [..., 1, column], and the columns of `a` in their order.
Values sorted_columns(Value keys, Value a) {
  const int64_t axis = a.rank() - 1;
  const Values order = sort({keys, columns_of(keys)}, axis,
                            [](const Values& x, const Values& y) { return x[0] < y[0]; });
  return {order[0], gather(a, as_coordinates(broadcast_to(order[1], a.dims())),
                           elements_along(axis, a.rank()))};
}

// U, S and V, for a matrix with at least as many rows as columns. U has `width` columns.
Values tall_svd(Value input, int64_t width) {
  const int64_t size = input.size(-1);
  const Value unit = largest_entry(input);
  const Values packed = householder_qr(scaled(input, 1 / unit));
  const Value r = upper_part(corner(packed[0], size, size));
  const Value v = orthogonalizer(r);
  const Values sorted = sorted_columns(-column_norms(matrix_product(r, v)), v);
  // Another QR normalises the columns, and completes them where singular values are 0.
  const Values rotated = householder_qr(matrix_product(r, sorted[1]));
  const Value signs =
      transposed(as_coordinates(select(real(diagonal(rotated[0])) < 0, scalar_like(r, -1), 1)));
  const Value inner = corner(householder_product(rotated[0], rotated[1]) * signs, width, width);
  const Value q = householder_product(corner(packed[0], input.size(-2), width), packed[1]);
  return {matrix_product(q, select(rows_of(inner) < size, inner, identity_like(inner))),
          -sorted[0] * unit, sorted[1]};
}

LOWER("_linalg_svd", [](Op& op, Value a, bool full_matrices, bool with_vectors) {
  Values results;
  for (const Type& type : op.operation().expected) results.push_back(full(op.builder(), type, 0));
  if (matrices(a).numel() == 0)
    return Values{identity_like(results[0]), results[1], identity_like(results[2])};
  op.check(~is_nan(a), Error::Kind::LinAlg, "the input matrix contains non-finite values");
  const bool wide = a.size(-2) < a.size(-1);
  const Value tall = wide ? adjoint(a) : a;
  const Values parts = tall_svd(tall, tall.size(full_matrices ? -2 : -1));
  if (!with_vectors) return Values{results[0], parts[1], results[2]};
  return Values{parts[wide ? 2 : 0], parts[1], adjoint(parts[wide ? 0 : 2])};
});

LOWER("_linalg_eigh", [](Op& op, Value input, std::string_view triangle, bool with_vectors) {
  const Value lower =
      triangle == "U" || triangle == "u" ? adjoint(matrices(input)) : matrices(input);
  const Value whole = select(rows_of(lower) > columns_of(lower), lower,
                             select(rows_of(lower) < columns_of(lower), adjoint(lower),
                                    convert(real(lower), lower.dtype())));
  const Value unit = largest_entry(whole);
  const Value a = scaled(whole, 1 / unit);
  // Shifted past its norm it is definite, so that its singular vectors are its eigenvectors.
  const Value v =
      orthogonalizer(a + scaled(identity_like(a), column_norms(transposed(column_norms(a)))));
  const Values sorted = sorted_columns(column_sums(real(conj(v) * matrix_product(a, v))), v);
  return Values{sorted[0] * unit, with_vectors ? sorted[1] : full(op.builder(), op.result(1), 0)};
});

}  // namespace
}  // namespace torch_tpu::ops
