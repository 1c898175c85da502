// L D L^T of a symmetric or Hermitian matrix, with the pivots of Bunch and Kaufman (1977), stored
// as LAPACK's sytrf stores its lower form. D has blocks of one row or two.
#include <cmath>

#include "ops/linalg/matrix.h"

namespace torch_tpu::ops {
namespace {

// Below, a number for each matrix is [..., 1, 1].

Value mirrored(Value a, bool hermitian) { return hermitian ? conj(a) : a; }
Value size_of(Value a) { return abs(real(a)) + abs(imag(a)); }

Value across(Value a, int64_t axis, Value (*reduction)(Value, const Dims&)) {
  return reshape(reduction(a, {axis}), kept_dims(a.dims(), {axis}));
}
Value row_at(Value a, Value index) {
  return across(select(eq(rows_of(a), index), a, 0), a.rank() - 2, reduce_sum);
}
Value swap_rows(Value a, Value i, Value j) {
  return select(eq(rows_of(a), i), row_at(a, j), select(eq(rows_of(a), j), row_at(a, i), a));
}

struct Pivot {
  Value row, is_pair, is_zero;
};

Pivot choose_pivot(Value a, Value k) {
  const double alpha = (1 + std::sqrt(17.0)) / 8;
  const int64_t axis = a.rank() - 2;
  const Value sizes = size_of(column(a, k));
  const Value place = rows_of(sizes);
  const Value own = row(sizes, k);
  const Value largest = across(select(place > k, sizes, 0), axis, reduce_max);
  const Value best =
      across(select((place > k) & eq(sizes, largest), place, a.size(-1) - 1), axis, reduce_min);
  const Value theirs = transposed(size_of(row_at(a, best)));
  const Value rival = across(select((place >= k) & ne(place, best), theirs, 0), axis, reduce_max);
  const Value moves = (own < alpha * largest) & (own < alpha * largest * (largest / rival));
  return {select(moves, best, k), moves & (row_at(theirs, best) < alpha * rival),
          ~(maximum(own, largest) > 0)};
}

// Eliminates column k, and k + 1 with it for a pair, from the whole symmetric part beyond.
Value eliminate(Value whole, Value k, const Pivot& pivot, bool hermitian) {
  const Value last = k + convert(pivot.is_pair, DType::I32);
  const Value rows = select(columns_of(whole) >= k, swap_rows(whole, last, pivot.row), whole);
  const Value a =
      select(rows_of(whole) >= k, transposed(swap_rows(transposed(rows), last, pivot.row)), rows);
  const Value left = column(a, k);
  const Value right = select(pivot.is_pair, column(a, k + 1), 0);
  const Value top = row(left, k);
  const Value side = select(pivot.is_pair, row(left, k + 1), 0);
  const Value bottom = select(pivot.is_pair, row(right, k + 1), 1);
  const Value determinant =
      select(pivot.is_zero, 1, top * bottom - side * mirrored(side, hermitian));
  const Value first = (left * bottom - right * side) / determinant;
  const Value second = (right * top - left * mirrored(side, hermitian)) / determinant;
  const Value rest = a - first * transposed(mirrored(left, hermitian)) -
                     second * transposed(mirrored(right, hermitian));
  const Value below =
      select(columns_of(a) > last, rest, select(eq(columns_of(a), k), first, second));
  return select((rows_of(a) > last) & (columns_of(a) >= k), below, a);
}

Values factorize_indefinite(Op& op, Value input, bool hermitian, bool check) {
  const Value lower = matrices(input);
  const Value diagonal = hermitian ? convert(real(lower), lower.dtype()) : lower;
  const Value a = select(rows_of(lower) < columns_of(lower), mirrored(transposed(lower), hermitian),
                         select(eq(rows_of(lower), columns_of(lower)), diagonal, lower));
  const Value zero = full(op.builder(), {DType::I32, concat(batch_of(a), {1, 1})}, 0);
  if (a.numel() == 0) return {a, full(op.builder(), op.result(1), 0), zero};
  const Value none = full(op.builder(), {DType::I32, concat(batch_of(a), {a.size(-1), 1})}, 0);
  const Values last = for_loop(a.size(-1), {a, none, zero}, [&](Value k, const Values& s) {
    const Value due = eq(row(s[1], k), 0);  // or else it was the second of a pair
    const Pivot pivot = choose_pivot(s[0], k);
    const Value covered = eq(rows_of(none), k) | (eq(rows_of(none), k + 1) & pivot.is_pair);
    return Values{select(due, eliminate(s[0], k, pivot, hermitian), s[0]),
                  select(due & covered, select(pivot.is_pair, -pivot.row - 1, pivot.row + 1), s[1]),
                  select(due & pivot.is_zero & eq(s[2], 0), k + 1, s[2])};
  });
  if (check) op.check(eq(last[2], 0), Error::Kind::LinAlg, "the input matrix is singular");
  return {lower_part(last[0]), last[1], last[2]};
}
LOWER("linalg_ldl_factor_ex", factorize_indefinite);

Value solve(Op& op, Value factors, Value given, Value right_sides, bool hermitian) {
  const int64_t size = matrices(factors).size(-1);
  const int64_t axis = factors.rank() - 2;
  const Value pivots = as_coordinates(convert(given, DType::I32));
  const Value negatives = scan(convert(pivots < 0, DType::I32), axis, 0, plus);
  const Value opens = (pivots < 0) & eq(negatives & 1, 1);
  const Value closes = (pivots < 0) & ~opens;
  const Value block_end = rows_of(pivots) + convert(opens, DType::I32);
  const Value partner = select(closes, block_end, abs(pivots) - 1);
  const Value lower = select(rows_of(factors) > transposed(block_end), factors, 0);
  const auto swap = [&](Value x, Value k) {
    return swap_rows(x, row(block_end, k), row(partner, k));
  };

  Value x = broadcast_to(right_sides, op.result().dims);
  x = for_loop(size, {x}, [&](Value k, const Values& s) {
    const Value swapped = swap(s[0], k);
    return Values{swapped - column(lower, k) * row(swapped, k)};
  })[0];

  const auto moved = [](Value v, int64_t by) { return pad_in_dim(v, 0, v.rank() - 2, by, -by); };
  const auto other = [&](Value v, const Term& alone) {
    return select(opens, moved(v, -1), select(closes, moved(v, 1), alone));
  };
  const Value own = as_coordinates(diagonal(factors));
  const Value under = as_coordinates(diagonal(moved(factors, -1)));
  const Value beside =
      select(opens, mirrored(under, hermitian), select(closes, moved(under, 1), 0));
  x = (x * other(own, 1) - beside * other(x, 0)) /
      (own * other(own, 1) - beside * other(beside, 0));

  return for_loop(size, {x}, [&](Value i, const Values& s) {
    const Value k = (size - 1) - i;
    const Value known =
        across(mirrored(column(lower, k), hermitian) * s[0], x.rank() - 2, reduce_sum);
    return Values{swap(select(eq(rows_of(x), k), s[0] - known, s[0]), k)};
  })[0];
}
LOWER("linalg_ldl_solve", solve);

}  // namespace
}  // namespace torch_tpu::ops
