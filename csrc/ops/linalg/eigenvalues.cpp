// Eigenvalues of general matrices, by Francis's double-shift QR iteration (Golub and Van Loan,
// "Matrix Computations", 7.5). It keeps a real matrix real, so that real eigenvalues and conjugate
// pairs are exactly so.
#include <limits>
#include <numbers>

#include "base/policy.h"
#include "ops/linalg/matrix.h"

namespace torch_tpu::ops {
namespace {

double rounding_of(Value x) {
  return real_type(x.dtype()) == DType::F32 ? std::numeric_limits<float>::epsilon()
                                            : std::numeric_limits<double>::epsilon();
}
Value times_real(Value x, Value factor) { return x * convert(factor, x.dtype()); }
Value over_real(Value x, Value divisor) {
  return times_real(x, 1 / select(divisor > 0, divisor, 1));
}
Value as_complex(Value x) { return is_float(x.dtype()) ? complex(x, full_like(x, 0)) : x; }
Value phase_of(Value x) { return select(eq(x, 0), 1, sign(x)); }
Value norms_along(Value x, int64_t axis) { return sqrt(reduce_sum(real(conj(x) * x), {axis})); }
Value element(Value a, Value i, Value j) { return reshape(dynamic_slice(a, {i, j}, {1, 1}), {}); }
/// Element i of the result is element i + `by` of the vector, or zero.
Value shifted(Value vector, int64_t by) { return pad_in_dim(vector, 0, 0, -by, by); }
/// Element i is a[i, i + `by`], or zero.
Value band(Value a, int64_t by) {
  return reduce_sum(select(eq(rows_of(a) + by, columns_of(a)), a, 0), {1});
}

// An order of rows and columns that puts last the rows whose diagonal element is an eigenvalue. A
// triangular matrix then has its eigenvalues exactly.
Value isolating_order(Value a) {
  const Value links = ne(a, 0) & ne(rows_of(a), columns_of(a));
  const Value places = iota_like(band(a, 0), 0);
  const Value depths = while_loop(
      {full_like(places, 0), places >= 0, constant(a.builder(), DType::Bool, true)},
      [](const Values& s) { return s[2]; },
      [&](const Values& s) {
        const Value left = s[1] & any(links & along(s[1], links, 1), {1});
        return Values{s[0] + convert(left, places.dtype()), left, any(ne(left, s[1]), {0})};
      })[0];
  return sort({depths, places}, 0, [](const Values& x, const Values& y) { return x[0] > y[0]; })[1];
}

Value rescaled(Value a, Value scales) {
  return select(eq(rows_of(a), columns_of(a)), a,
                times_real(a, along(scales, a, 1) / along(scales, a, 0)));
}

// Scales that bring each row's norm near its column's. All move at once, so each goes half the way.
Value balancing_scales(Value a) {
  constexpr int kRounds = 12;
  return for_loop(kRounds, {full_like(norms_along(a, 0), 1)}, [&](Value, const Values& s) {
    const Value ratio = norms_along(rescaled(a, s[0]), 1) / norms_along(rescaled(a, s[0]), 0);
    const Value doublings = round_nearest_even(log(ratio) / (4 * std::numbers::ln2));
    const Value factor = power(scalar_like(doublings, 2), doublings);
    return Values{select((ratio > 0) & (ratio < kInfinity), s[0] * factor, s[0])};
  })[0];
}

// A vector u such that 1 - 2 u uᴴ / uᴴ u takes `x` to the axis that `first` marks. It is zero if
// `x` lies there already.
Value reflector(Value x, Value first) {
  x = over_real(x, reduce_max(abs(x), {0}));
  const Value head = reduce_sum(select(first, x, 0), {0});
  // With a first element of exactly 1, a reflection that changes little also rounds little.
  const Value u = select(first, 1, x / (head + times_real(phase_of(head), norms_along(x, 0))));
  return select(any(ne(x, 0) & ~first, {0}), u, 0);
}

Value doubled_dual(Value u) { return over_real(conj(u), reduce_sum(real(conj(u) * u), {0}) / 2); }

Value reflect_rows(Value a, Value u) {
  return a - along(u, a, 0) * along(reduce_sum(along(doubled_dual(u), a, 0) * a, {0}), a, 1);
}
Value reflect_columns(Value a, Value u) {
  return a - along(reduce_sum(a * along(u, a, 1), {1}), a, 0) * along(doubled_dual(u), a, 1);
}

// H and Q, with a = Q H Qᴴ.
Values hessenberg(Value a) {
  return for_loop(a.size(0) - 1, {a, identity_like(a)}, [](Value k, const Values& s) {
    const Value x = flatten(column(s[0], k));
    const Value u = reflector(select(iota_like(x, 0) > k, x, 0), eq(iota_like(x, 0), k + 1));
    const Value h = reflect_columns(reflect_rows(s[0], u), u);
    return Values{select(eq(columns_of(h), k) & (rows_of(h) > k + 1), 0, h),
                  reflect_columns(s[1], u)};
  });
}

// The eigenvalues of [[a, b], [c, d]], less d. The second is the nearer to 0.
Values block_offsets(Value a, Value b, Value c, Value d) {
  const Value unit = abs(a - d) + abs(b) + abs(c);
  const Value half = over_real(a - d, unit) / 2;
  const Value cross = over_real(b, unit) * over_real(c, unit);
  const Value square = half * half + cross;
  const bool is_real = is_float(a.dtype());
  const Value root =
      is_real ? complex(sqrt(maximum(square, 0)), sqrt(maximum(-square, 0))) : sqrt(square);
  const Value far = as_complex(half) + select(real(conj(as_complex(half)) * root) < 0, -root, root);
  Value near = select(eq(far, 0), 0, -as_complex(cross) / far);
  if (is_real) near = select(square < 0, conj(far), near);
  return {times_real(far, unit), times_real(near, unit)};
}

// The first column of (H - s)(H - s̄) for the rows from `low` to `high`, with Wilkinson's shift s. A
// complex matrix takes s twice. Every tenth sweep has another, which breaks cycles.
Value first_column(Value h, Value low, Value high, Value sweeps) {
  const Value last = element(h, high, high);
  const Value below = element(h, high, high - 1);
  const Value size = abs(below) + abs(element(h, high - 1, high - 2));
  const Value offset = select(
      eq(remainder(sweeps, 10), 9), complex(0.75 * size, 0.66 * size),
      block_offsets(element(h, high - 1, high - 1), element(h, high - 1, high), below, last)[1]);
  const bool is_real = is_float(h.dtype());
  const Value centre = last + (is_real ? real(offset) : offset);
  Values parts{element(h, low, low) - centre, element(h, low + 1, low + 1) - centre,
               element(h, low, low + 1),      element(h, low + 1, low),
               element(h, low + 2, low + 1),  is_real ? imag(offset) : full_like(last, 0)};
  const Value unit = abs(parts[0]) + abs(parts[3]) + abs(parts[5]);
  for (Value& part : parts) part = reshape(over_real(part, unit), {1});
  return concatenate({parts[0] * parts[0] + parts[5] * parts[5] + parts[2] * parts[3],
                      parts[3] * (parts[0] + parts[1]), parts[3] * parts[4]},
                     0);
}

// Chases the bulge that `start` makes from row `low` to row `high`.
Values francis_sweep(const Values& schur, Value start, Value low, Value high) {
  return for_loop(high - low, schur, [&](Value i, const Values& s) {
    const Value k = low + i;
    const Value rows = dynamic_slice_in_dim(s[0], 0, k, 3);
    const Value x = select(eq(i, 0), start, flatten(column(rows, maximum(k - 1, 0))));
    const Value u = reflector(select(iota_like(x, 0) + k <= high, x, 0), eq(iota_like(x, 0), 0));
    const Value cleared =
        (columns_of(rows) < k) & (rows_of(rows) > 0) & (rows_of(rows) + k <= high);
    Values next{dynamic_update_slice_in_dim(s[0], select(cleared, 0, reflect_rows(rows, u)), 0, k),
                s[1]};
    for (Value& a : next)
      a = dynamic_update_slice_in_dim(a, reflect_columns(dynamic_slice_in_dim(a, 1, k, 3), u), 1,
                                      k);
    return next;
  });
}

// H without the elements below its diagonal that are negligible, and the last row of a block of
// more than two that is left, or else 0.
Values deflated(Value h) {
  const Value below = abs(band(h, -1));
  const Value own = abs(band(h, 0)) + shifted(abs(band(h, 0)), -1);
  const Value scale = select(own > 0, own, shifted(below, -1) + shifted(below, 1));
  // The matrix has been scaled to 1, so the floor is far below its rounding.
  const Value joined = below > rounding_of(h) * maximum(scale, rounding_of(h) * rounding_of(h));
  const Value is_cut = eq(rows_of(h), columns_of(h) + 1) & ~along(joined, h, 0);
  return {select(is_cut, 0, h),
          reduce_max(select(joined & shifted(joined, -1), iota_like(joined, 0), 0), {0})};
}

// T and Q, with a = Q T Qᴴ and blocks of one or two on the diagonal of T, and whether it got there.
Values block_schur(Value a) {
  const int64_t size = a.size(0);
  // With the margin, a slice of three fits at every row.
  Values state = hessenberg(a);
  for (Value& each : state) each = corner(each, size + 2, size + 2);
  const Values first = deflated(state[0]);
  state = while_loop(
      {first[0], state[1], first[1], full_like(first[1], 0)},
      [&](const Values& s) { return (s[2] > 0) & (s[3] < 30 * (size + 10)); },
      [](const Values& s) {
        const Value below = band(s[0], -1);
        const Value places = iota_like(below, 0);
        const Value low = reduce_max(select(eq(below, 0) & (places < s[2]), places, 0), {0});
        const Values swept =
            francis_sweep({s[0], s[1]}, first_column(s[0], low, s[2], s[3]), low, s[2]);
        const Values next = deflated(swept[0]);
        return Values{next[0], swept[1], next[1], select(eq(next[1], s[2]), s[3] + 1, 0)};
      });
  return {corner(state[0], size, size), corner(state[1], size, size), eq(state[2], 0)};
}

// The eigenvalues of such a T, and a rotation of each block of two that makes it triangular.
Values block_eigenvalues(Value t) {
  const Value here = band(t, 0);
  const Value below = shifted(band(t, -1), 1);
  const Value begins = ne(below, 0);
  const Value ends = shifted(begins, -1);
  const Value next = as_complex(shifted(here, 1));
  const Values offsets = block_offsets(here, band(t, 1), below, shifted(here, 1));
  const Value unit = abs(offsets[0]) + abs(below);
  const Values parts{over_real(offsets[0], unit), over_real(as_complex(below), unit)};
  const Value length = sqrt(real(conj(parts[0]) * parts[0] + conj(parts[1]) * parts[1]));
  const Value cosine = select(begins, over_real(parts[0], length), 1);
  const Value sine = select(begins, over_real(parts[1], length), 0);
  const Value lag = rows_of(t) - columns_of(t);
  const Value rotation = select(
      eq(lag, 0), along(select(ends, conj(shifted(cosine, -1)), cosine), t, 0),
      select(eq(lag, 1), along(sine, t, 1), select(eq(lag, -1), -along(conj(sine), t, 0), 0)));
  return {select(begins, next + offsets[0],
                 select(ends, shifted(next + offsets[1], -1), as_complex(here))),
          rotation};
}

// The eigenvectors of a triangular matrix whose diagonal is `values`, from the last row up.
Value triangular_eigenvectors(Value t, Value values) {
  const double rounding = rounding_of(t);
  const Value least = rounding * maximum(abs(values), rounding);
  const Value above = select(rows_of(t) < columns_of(t), t, 0);
  return for_loop(t.size(0), {identity_like(t)}, [&](Value step, const Values& s) {
    const Value i = (t.size(0) - 1) - step;
    const Value gaps = values - dynamic_slice_in_dim(values, 0, i, 1);
    const Value sums = reduce_sum(along(flatten(row(above, i)), t, 0) * s[0], {0});
    const Value found = sums / select(abs(gaps) < least, as_complex(least), gaps);
    const Value x = select(eq(rows_of(t), i) & (columns_of(t) > i), along(found, t, 1), s[0]);
    return Values{over_real(x, along(maximum(abs(found), 1), t, 1))};
  })[0];
}

// As LAPACK's: of length 1, and with the largest element real.
Value normalized_columns(Value v) {
  v = over_real(v, along(reduce_max(abs(v), {0}), v, 1));
  const Value top =
      reduce({abs(v), rows_of(v)}, {scalar_like(abs(v), -1), scalar_like(rows_of(v), 0)}, {0},
             extreme_with_position(true))[1];
  const Value is_top = eq(rows_of(v), along(top, v, 1));
  const Value turn = conj(phase_of(reduce_sum(select(is_top, v, 0), {0})));
  v = select(is_top, as_complex(abs(v)), v * along(turn, v, 1));
  return over_real(v, along(norms_along(v, 0), v, 1));
}

// The eigenvalues and eigenvectors of one matrix, and whether they were found.
Values eigenpairs(Value input) {
  const Value order = as_coordinates(isolating_order(input));
  Value a = input;
  for (const int64_t axis : {0, 1}) a = gather(a, order, slices_along(axis, 2, 1));
  const Value first_unit = reduce_max(abs(a), {0, 1});
  const Value scales = balancing_scales(over_real(a, first_unit));
  a = rescaled(a, scales);
  // A power of two, so that what is isolated keeps its bits.
  const Value largest = reduce_max(abs(a), {0, 1});
  const Value unit = select(
      largest > 0, power(scalar_like(largest, 2), floor(log(largest) / std::numbers::ln2) - 1), 1);
  const Values schur = block_schur(over_real(a, unit));
  const Values blocks = block_eigenvalues(schur[0]);
  const Value values = blocks[0];
  const Value t =
      matrix_product(adjoint(blocks[1]), matrix_product(as_complex(schur[0]), blocks[1]));
  Value v = matrix_product(as_complex(schur[1]),
                           matrix_product(blocks[1], triangular_eigenvectors(t, values)));
  v = normalized_columns(times_real(v, along(scales, v, 0)));
  if (is_float(input.dtype())) {
    const Value height = along(imag(values), v, 1);
    v = select(eq(height, 0), normalized_columns(as_complex(real(v))),
               select(height < 0, conj(pad_in_dim(v, 0, 1, 1, -1)), v));
  }
  return {times_real(values, unit),
          scatter(full_like(v, 0), order, v, slices_along(0, 2, 1), replace), schur[2]};
}

Values eig(Op& op, Value input) {
  const int64_t size = matrices(input).size(-1);
  require(input.size(-2) == size, "linalg.eig: A must be batches of square matrices");
  accept_only(size <= policy::kLargestEigenproblem, "the iteration is too serial for more than ",
              policy::kLargestEigenproblem, " rows");
  const Value blank = full_like(as_complex(input), 0);
  const Dims of_values = concat(batch_of(input), {size});
  if (input.numel() == 0) return {reshape(blank, of_values), blank};
  const Value is_finite = (abs(real(input)) < kInfinity) & (abs(imag(input)) < kInfinity);
  op.check(is_finite, Error::Kind::Runtime,
           "torch.linalg.eig: input tensor should not contain infs or NaNs.");
  const int64_t count = input.numel() / (size * size);
  const Value all = reshape(select(is_finite, input, 0), {count, size, size});
  const Values inits{full(op.builder(), {blank.dtype(), {count, size}}, 0),
                     full(op.builder(), {blank.dtype(), all.dims()}, 0),
                     constant(op.builder(), DType::Bool, true)};
  const Values found = for_loop(count, inits, [&](Value i, const Values& s) {
    const Values one = eigenpairs(reshape(dynamic_slice_in_dim(all, 0, i, 1), {size, size}));
    return Values{dynamic_update_slice_in_dim(s[0], reshape(one[0], {1, size}), 0, i),
                  dynamic_update_slice_in_dim(s[1], reshape(one[1], {1, size, size}), 0, i),
                  s[2] & one[2]};
  });
  op.check(found[2], Error::Kind::LinAlg, "linalg.eig: The algorithm failed to converge");
  return {reshape(found[0], of_values), reshape(found[1], input.dims())};
}
LOWER("linalg_eig", eig, Strides::Columns);

}  // namespace
}  // namespace torch_tpu::ops
