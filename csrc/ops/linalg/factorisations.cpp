// Cholesky, LU and QR factorisations, and what follows from them. Matrices are the last two axes.
#include <algorithm>
#include <numbers>

#include "ops/linalg/matrix.h"

namespace torch_tpu::ops {
namespace {

// LAPACK's `info`: one more than the first position that is `bad`, or 0.
Value first_failure(Value bad) {
  const int64_t axis = bad.rank() - 1;
  const Value first =
      reduce_min(select(bad, iota_like(bad, axis) + 1, highest(DType::I32)), {axis});
  return select(any(bad, {axis}), first, 0);
}

Value checked(const Op& op, Value info, bool check, std::string_view message) {
  if (check) op.check(eq(info, 0), Error::Kind::LinAlg, message);
  return info;
}

// ---- Cholesky

// XLA does not say where a factorisation failed. This loop does, and runs only if one has.
Value first_indefinite_minor(Value a, Value factor) {
  const Value failed = any(~(real(diagonal(factor)) > 0), {a.rank() - 2});
  if (a.numel() == 0) return convert(failed, DType::I32);
  const Value trips = convert(any(failed, range(failed.rank())), DType::I32) * a.size(-1);
  const Value pivots = diagonal(for_loop(trips, {a}, [&](Value k, const Values& s) {
    const Value below = column(s[0], k);
    return Values{select((rows_of(a) > k) & (columns_of(a) > k),
                         s[0] - below * adjoint(below) / row(below, k), s[0])};
  })[0]);
  // Rounding may let this loop pass a matrix that XLA has refused.
  const Value info = first_failure(~(real(pivots) > 0));
  return select(failed, select(eq(info, 0), a.size(-1), info), 0);
}

LOWER("linalg_cholesky_ex", [](Op& op, Value input, bool upper, bool check) {
  const Value a = upper ? adjoint(matrices(input)) : matrices(input);
  const Value factor = lower_part(cholesky(a));
  return Values{
      upper ? adjoint(factor) : factor,
      checked(op, first_indefinite_minor(a, factor), check, "the input is not positive-definite")};
});

LOWER(
    "cholesky",
    [](Op& op, Value a, bool upper) {
      const Value factor = lower_part(cholesky(upper ? adjoint(matrices(a)) : matrices(a)));
      op.check(real(diagonal(factor)) > 0, Error::Kind::LinAlg,
               "the input is not positive-definite");
      return upper ? adjoint(factor) : factor;
    },
    Strides::Columns);

Value cholesky_solve(Value b, Value factor, bool upper) {
  const Value lower = upper ? adjoint(matrices(factor)) : matrices(factor);
  return triangular_solve(adjoint(lower), triangular_solve(lower, b, {}), {.lower = false});
}
LOWER("_cholesky_solve_helper", cholesky_solve, Strides::Columns);
LOWER(
    "cholesky_inverse",
    [](Op& op, Value factor, bool upper) {
      op.check(ne(diagonal(matrices(factor)), 0), Error::Kind::LinAlg,
               "the input matrix is singular");
      return cholesky_solve(identity_like(factor), factor, upper);
    },
    Strides::Columns);

LOWER(
    "linalg_solve_triangular",
    [](Value a, Value b, bool upper, bool left, bool unit) {
      return triangular_solve(a, b, {!upper, unit, left});
    },
    Strides::Columns);

LOWER("triangular_solve", [](Op& op, Value b, Value a, bool upper, bool transpose, bool unit) {
  return Values{triangular_solve(transpose ? transposed(a) : a, b, {upper == transpose, unit}),
                broadcast_to(a, op.result(1).dims)};
});

// ---- LU, with partial pivoting

struct Lu {
  Value factors;  // L below the diagonal, and U
  Value pivots;   // from 1: the row that each row was swapped with, in turn

  Value info() const { return first_failure(eq(diagonal(factors), 0)); }

  // [..., row, 1]: the row of the matrix that each row of L U is.
  Value order() const {
    const Value place =
        iota(factors.builder(), {DType::I32, concat(batch_of(factors), {factors.size(-2), 1})},
             factors.rank() - 2);
    if (pivots.numel() == 0) return place;
    return for_loop(pivots.size(-1), {place}, [&](Value k, const Values& s) {
      return Values{swap_rows(s[0], k, row(as_coordinates(pivots), k) - 1)};
    })[0];
  }

  // x such that A x = b, or with the adjoint of A.
  Value solve(Value b, bool with_adjoint) const {
    const int64_t axis = std::max(b.rank(), factors.rank()) - 2;
    b = broadcast_to(
        b, concat(broadcast_shapes(batch_of(b), batch_of(factors)), {b.size(-2), b.size(-1)}));
    const Value at = broadcast_to(order(), concat(batch_of(b), {b.size(-2), 1}));
    const Addressing rows{.indexed = {axis},
                          .window = {axis + 1},
                          .batching = range(axis),
                          .index_batching = range(axis)};
    if (!with_adjoint) {
      return triangular_solve(
          factors, triangular_solve(factors, gather(b, at, rows), {.unit_diagonal = true}),
          {.lower = false});
    }
    const Value x = triangular_solve(adjoint(factors), triangular_solve(adjoint(factors), b, {}),
                                     {.lower = false, .unit_diagonal = true});
    return scatter(x, at, x, rows, replace);
  }

  // `other` is [..., 1, 1].
  static Value swap_rows(Value a, Value k, Value other) {
    const int64_t axis = a.rank() - 2;
    const Value chosen = eq(rows_of(a), other);
    const Value theirs =
        reshape(reduce_sum(select(chosen, a, 0), {axis}), kept_dims(a.dims(), {axis}));
    return select(eq(rows_of(a), k), theirs, select(chosen, row(a, k), a));
  }
};

Lu factorize(Value a) {
  const int64_t axis = matrices(a).rank() - 2;
  const int64_t steps = std::min(a.size(-2), a.size(-1));
  const Value none = full(a.builder(), {DType::I32, concat(batch_of(a), {steps})}, 0);
  if (a.numel() == 0) return {a, none};
  const Values last = for_loop(steps, {a, none}, [&](Value k, const Values& s) {
    const Value candidates = column(s[0], k);
    const Value sizes =
        select(rows_of(candidates) >= k, abs(real(candidates)) + abs(imag(candidates)), -1);
    const Value best = reduce({sizes, rows_of(sizes)},
                              {scalar_like(sizes, -1), scalar_like(k, highest(DType::I32))}, {axis},
                              extreme_with_position(true))[1];
    const Value swapped = Lu::swap_rows(s[0], k, as_coordinates(best));
    const Value below = column(swapped, k);
    const Value pivot = row(below, k);
    const Value multipliers = below / select(eq(pivot, 0), 1, pivot);
    const Value eliminated =
        select(columns_of(a) > k, swapped - multipliers * row(swapped, k), multipliers);
    return Values{select((rows_of(a) > k) & (columns_of(a) >= k), eliminated, swapped),
                  dynamic_update_slice_in_dim(s[1], best + 1, axis, k)};
  });
  return {last[0], last[1]};
}

constexpr std::string_view kSingular = "the input matrix is singular";

LOWER("linalg_lu_factor_ex", [](Op& op, Value a, bool pivot, bool check) {
  accept_only(pivot, "LU without pivoting");
  const Lu lu = factorize(a);
  return Values{lu.factors, lu.pivots, checked(op, lu.info(), check, kSingular)};
});

// P, L and U. Those that are not wanted are empty.
Values unpack(const Op& op, const Lu& lu) {
  const Value a = lu.factors;
  const int64_t rows = a.size(-2);
  const int64_t steps = std::min(rows, a.size(-1));
  const Value left = corner(a, rows, steps);
  Values parts{eq(transposed(lu.order()), rows_of(corner(a, rows, rows))),
               select(rows_of(left) > columns_of(left), left, identity_like(left)),
               upper_part(corner(a, steps, a.size(-1)))};
  for (size_t i = 0; i < parts.size(); ++i) {
    if (op.result(i).numel() == 0) parts[i] = full(op.builder(), op.result(i), 0);
  }
  return parts;
}
LOWER("lu_unpack",
      [](Op& op, Value factors, Value pivots) { return unpack(op, {factors, pivots}); });
LOWER("linalg_lu", [](Op& op, Value a, bool pivot) {
  accept_only(pivot, "LU without pivoting");
  return unpack(op, factorize(a));
});

LOWER("linalg_lu_solve", [](Value factors, Value pivots, Value b, bool left, bool with_adjoint) {
  const Lu lu{matrices(factors), pivots};
  return left ? lu.solve(b, with_adjoint) : adjoint(lu.solve(adjoint(b), !with_adjoint));
});

LOWER("linalg_inv_ex", [](Op& op, Value a, bool check) {
  const Lu lu = factorize(a);
  return Values{lu.solve(identity_like(a), false), checked(op, lu.info(), check, kSingular)};
});

// ---- QR

LOWER("geqrf", householder_qr, Strides::Columns);
LOWER("linalg_householder_product", householder_product, Strides::Columns);

LOWER(
    "ormqr",
    [](Value reflectors, Value factors, Value other, bool left, bool with_adjoint) {
      const int64_t size = matrices(reflectors).size(-2);
      require(batch_of(matrices(other)) == batch_of(reflectors) &&
                  factors.size(-1) == std::min(size, reflectors.size(-1)),
              "the shapes do not match");
      const Value q = householder_product(corner(reflectors, size, size), factors);
      const Value applied = with_adjoint ? adjoint(q) : q;
      return left ? matrix_product(applied, other) : matrix_product(other, applied);
    },
    Strides::Columns);

LOWER("linalg_qr", [](Op& op, Value a, std::string_view mode) {
  const Values packed = householder_qr(a);
  const int64_t shared = op.result(1).dims[a.rank() - 2];
  const Value q = mode == "r"
                      ? full(op.builder(), op.result(0), 0)
                      : householder_product(corner(packed[0], a.size(-2), shared), packed[1]);
  return Values{q, upper_part(corner(packed[0], shared, a.size(-1)))};
});

// ---- Functions of matrices

LOWER("torch_tpu::matrix_product", [](Value a, Value b) {
  const Dims batch = broadcast_shapes(batch_of(matrices(a)), batch_of(matrices(b)));
  const auto whole = [&](Value x) {
    return broadcast_to(x, concat(batch, {x.size(-2), x.size(-1)}));
  };
  a = whole(a);
  return matrix_product(a, whole(b));
});

// Taylor's series of the matrix, halved until its norm is at most 2, and then squared as often.
LOWER("linalg_matrix_exp", [](Value input) {
  require(input.rank() >= 2 && input.size(-1) == input.size(-2), "expected square matrices");
  const Value a = matrices(widen(input));
  if (a.size(-1) <= 1) return convert(exp(a), input.dtype());
  const Dims axes{a.rank() - 2, a.rank() - 1};
  const Value norm = unreduce(reduce_max(reduce_sum(abs(a), {axes[0]}), {axes[0]}), a, axes);
  const Value finite = norm < kInfinity;
  const Value halvings = select(finite & (norm > 2), ceil(log(norm / 2) * std::numbers::log2e), 0);
  const Value small = a * convert(power(0.5, halvings), a.dtype());
  const int terms = real_type(a.dtype()) == DType::F64 ? 25 : 16;
  const Value series = for_loop(terms, {identity_like(a)}, [&](Value i, const Values& s) {
    return Values{identity_like(a) + matrix_product(small, s[0]) / convert(terms - i, a.dtype())};
  })[0];
  const Value counts = convert(halvings, DType::I32);
  const Value y =
      for_loop(reduce_max(counts, range(a.rank())), {series}, [&](Value i, const Values& s) {
        return Values{select(i < counts, matrix_product(s[0], s[0]), s[0])};
      })[0];
  return convert(select(finite, y, kNan), input.dtype());
});

}  // namespace
}  // namespace torch_tpu::ops
