// Reductions and scans.
#include <algorithm>
#include <cmath>

#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

using MaybeDims = std::optional<Dims>;

Value keep(Value reduced, Value x, const Dims& axes, bool keepdim) {
  return keepdim ? reshape(reduced, kept_dims(x.dims(), axes)) : reduced;
}

// `x` in the type that a sum to `result` accumulates in. A count of flags fits 32 bits.
Value accumulator(Value x, DType result) {
  if (x.dtype() == DType::Bool && result == DType::I64) return convert(x, index_type(x.numel()));
  return widen(convert(x, result));
}

LOWER("sum.dim_IntList", [](Op& op, Value x, const MaybeDims& dims) {
  return reduce_sum(accumulator(x, op.result().dtype), wrap_dims(dims, x.rank()));
});

LOWER("nansum", [](Value x, const MaybeDims& dims, bool keepdim, std::optional<DType> dtype) {
  accept_only(!is_complex(x.dtype()), "nansum does not support complex inputs");
  const DType result = dtype.value_or(is_float(x.dtype()) ? x.dtype() : DType::I64);
  const Dims axes = wrap_dims(dims, x.rank());
  return keep(convert(reduce_sum(accumulator(select(is_nan(x), 0, x), result), axes), result), x,
              axes, keepdim);
});

LOWER("count_nonzero.dim_IntList", [](Value x, const Dims& dims) {
  return convert(reduce_sum(accumulator(ne(x, 0), DType::I64), wrap_dims(dims, x.rank())),
                 DType::I64);
});

LOWER("trace", [](Value x) {
  require(x.rank() == 2 && x.dtype() != DType::Bool, "expected a matrix of numbers");
  const DType result = is_inexact(x.dtype()) ? x.dtype() : DType::I64;
  const Value diagonal = select(eq(iota_like(x, 0), iota_like(x, 1)), x, 0);
  return convert(reduce_sum(accumulator(diagonal, result), {0, 1}), result);
});

LOWER("mean.dim", [](Op& op, Value x, const MaybeDims& dims) {
  return mean(convert(x, widened(op.result().dtype)), wrap_dims(dims, x.rank()));
});

LOWER("prod.dim_int", [](Op& op, Value x, int64_t dim) {
  return reduce(accumulator(x, op.result().dtype), 1, wrap_dims(Dims{dim}, x.rank()), times);
});

LOWER("prod", [](Value x, std::optional<DType> dtype) {
  const DType result = dtype.value_or(is_inexact(x.dtype()) ? x.dtype() : DType::I64);
  return convert(reduce(accumulator(x, result), 1, range(x.rank()), times), result);
});

LOWER("amax", [](Value x, const Dims& dims) { return reduce_max(x, wrap_dims(dims, x.rank())); });
LOWER("amin", [](Value x, const Dims& dims) { return reduce_min(x, wrap_dims(dims, x.rank())); });

LOWER("aminmax", [](Value x, std::optional<int64_t> dim) {
  const Dims axes = wrap_dims(dim ? Dims{*dim} : Dims{}, x.rank());
  return Values{reduce_min(x, axes), reduce_max(x, axes)};
});

// The exclusive or of each element's bits as a 64-bit number.
LOWER("hash_tensor", [](Value x, const Dims& dims, bool /*keepdim*/, int64_t mode) {
  accept_only(mode == 0 && !is_complex(x.dtype()), "not implemented for this mode or dtype");
  const Value bits =
      bitcast_convert(convert(x, is_float(x.dtype()) ? DType::F64 : DType::I64), DType::U64);
  return reduce(bits, 0, wrap_dims(dims, x.rank()), [](Value a, Value b) { return a ^ b; });
});

Dims all_axes_of_nonempty(Value x) {
  require(x.numel() > 0, "Expected reduction dim to be specified for input.numel() == 0");
  return range(x.rank());
}
LOWER("max", [](Value x) { return reduce_max(x, all_axes_of_nonempty(x)); });
LOWER("min", [](Value x) { return reduce_min(x, all_axes_of_nonempty(x)); });

Values extreme(Value x, std::optional<int64_t> dim, bool largest) {
  x = dim ? at_least_1d(x) : flatten(x);
  const int64_t axis = wrap_dim(dim.value_or(0), x.rank());
  const Value positions = iota_like(x, axis);
  return reduce({x, positions},
                {scalar_like(x, largest ? lowest(x.dtype()) : highest(x.dtype())),
                 scalar_like(positions, highest(positions.dtype()))},
                {axis}, extreme_with_position(largest));
}
LOWER("max.dim", [](Value x, int64_t dim) { return extreme(x, dim, true); });
LOWER("min.dim", [](Value x, int64_t dim) { return extreme(x, dim, false); });

Value position_of_extreme(Value x, std::optional<int64_t> dim, bool largest) {
  accept_only(x.dtype() != DType::Bool, "does not support bool input");
  return extreme(x, dim, largest)[1];
}
LOWER("argmax", [](Value x, std::optional<int64_t> d) { return position_of_extreme(x, d, true); });
LOWER("argmin", [](Value x, std::optional<int64_t> d) { return position_of_extreme(x, d, false); });

// For any and all, an empty list of dimensions reduces nothing.
Dims logical_axes(Value x, const MaybeDims& dims) {
  return dims && dims->empty() ? Dims{} : wrap_dims(dims, x.rank());
}
Value all(Value x, const Dims& axes) { return ~any(~convert(x, DType::Bool), axes); }
LOWER("any", [](Value x) { return any(x, range(x.rank())); });
LOWER("any.dim", [](Value x, int64_t dim) { return any(x, logical_axes(x, Dims{dim})); });
LOWER("any.dims", [](Value x, const MaybeDims& dims) { return any(x, logical_axes(x, dims)); });
LOWER("all", [](Value x) { return all(x, range(x.rank())); });
LOWER("all.dim", [](Value x, int64_t dim) { return all(x, logical_axes(x, Dims{dim})); });
LOWER("all.dims", [](Value x, const MaybeDims& dims) { return all(x, logical_axes(x, dims)); });

template <bool kRoot, bool kWithMean>
Values moments(Value input, const MaybeDims& dims, std::optional<double> correction, bool keepdim) {
  accept_only(is_inexact(input.dtype()), "std and var only support floating point and complex");
  const Value x = widen(input);
  const Dims axes = wrap_dims(dims, x.rank());
  const auto [centre, squares] = spread_over(x, axes);
  const double freedom = static_cast<double>(count(x, axes)) - correction.value_or(1);
  Value spread = squares / std::max(freedom, 0.0);
  if (kRoot) spread = sqrt(spread);
  Values results{keep(convert(spread, real_type(input.dtype())), x, axes, keepdim)};
  if (kWithMean) results.push_back(keep(convert(centre, input.dtype()), x, axes, keepdim));
  return results;
}
LOWER("var.correction", moments<false, false>);
LOWER("std.correction", moments<true, false>);
LOWER("var_mean.correction", moments<false, true>);
LOWER("std_mean.correction", moments<true, true>);

Value vector_norm(Value x, std::optional<double> order, const MaybeDims& dims, DType result) {
  const double p = order.value_or(2);
  const Dims axes = wrap_dims(dims, x.rank());
  const Value size = convert(abs(widen(x)), widened(result));
  if (p == 0) return reduce_sum(convert(ne(size, 0), size.dtype()), axes);
  if (std::isinf(p)) return p > 0 ? reduce(size, 0, axes, maximum) : reduce_min(size, axes);
  if (p == 1 || count(x, axes) == 1) return reduce_sum(size, axes);
  if (p == 2) return sqrt(reduce_sum(size * size, axes));
  return power(reduce_sum(power(size, p), axes), 1 / p);
}
LOWER("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype",
      [](Op& op, Value x, std::optional<double> order, const MaybeDims& dims) {
        return vector_norm(x, order, dims, op.result().dtype);
      });

// What each slice of `x` across `axes` is multiplied by to bring its norm down to `limit`.
Value shrinkage(Value x, const Dims& axes, double order, double limit) {
  const Value norm =
      axes.empty() ? abs(widen(x)) : vector_norm(x, order, axes, real_type(x.dtype()));
  return unreduce(convert(select(norm > limit, limit / (norm + 1e-7), 1), widened(x.dtype())), x,
                  axes);
}

LOWER("renorm", [](Value x, double order, int64_t dim, double limit) {
  return widen(x) * shrinkage(x, other_axes(x.rank(), {wrap_dim(dim, x.rank())}), order, limit);
});

LOWER("embedding_renorm_", [](Op& op, Value weights, Value ids, double limit, double order) {
  require(real_float(weights).rank() == 2, "expected a 2-dimensional weight");
  const Value at = as_coordinates(checked_index(op, flatten(ids), weights.size(0), true));
  const Value rows = gather(weights, at, slices_along(0, 2, 1));
  const Value shrunk = convert(widen(rows) * shrinkage(rows, {1}, order, limit), rows.dtype());
  return scatter(weights, at, shrunk, slices_along(0, 2, 1), replace);
});

// The differences of each row of `a` from each row of `b`: [..., row of a, row of b, feature].
Value row_differences(Value a, Value b) {
  require(a.rank() >= 2 && b.rank() >= 2 && a.size(-1) == b.size(-1) && a.dtype() == b.dtype(),
          "the rows do not match");
  accept_only(a.dtype() == DType::F32 || a.dtype() == DType::F64, "not implemented for ",
              a.dtype());
  Dims left = a.dims();
  Dims right = b.dims();
  left.insert(left.end() - 1, 1);
  right.insert(right.end() - 2, 1);
  return reshape(a, left) - reshape(b, right);
}

Value distances(Value a, Value b, double order) {
  require(order >= 0, "only non-negative p values are supported");
  const Value offsets = row_differences(a, b);
  if (order == 0) return reduce_sum(minimum(ceil(abs(offsets)), 1), {offsets.rank() - 1});
  return vector_norm(offsets, order, Dims{-1}, a.dtype());
}
LOWER("_cdist_forward", distances);

// For the rows of `a`.
Value distances_backward(Value grad, Value a, Value b, double order, Value all) {
  const Value offsets = row_differences(a, b);
  const Dims last{offsets.rank() - 1};
  const Value length = unreduce(all, offsets, last);
  Value slope = sign(offsets);
  if (std::isinf(order)) {
    slope = select(eq(abs(offsets), length), slope, 0);
  } else if (order == 2) {
    slope = offsets / length;
  } else if (order != 1) {
    slope = slope * power(abs(offsets) / length, order - 1);
  }
  slope = order == 0 ? full_like(slope, 0) : select(eq(offsets, 0), 0, slope);
  return reduce_sum(slope * unreduce(grad, offsets, last), {offsets.rank() - 2});
}
LOWER("_cdist_backward", distances_backward);

// The running extreme and its last position. NaN wins.
template <bool kLargest>
Values running_extreme(Value x, int64_t dim) {
  const Value best =
      scan(x, dim, kLargest ? lowest(x.dtype()) : highest(x.dtype()), kLargest ? maximum : minimum);
  const Value line = at_least_1d(x);
  const Value records =
      select(eq(x, best) | is_nan(x), iota_like(line, wrap_dim(dim, x.rank())), 0);
  return {best, reshape(convert(scan(records, dim, 0, maximum), DType::I64), x.dims())};
}
LOWER("cummax", running_extreme<true>);
LOWER("cummin", running_extreme<false>);

LOWER("_logcumsumexp", [](Value x, int64_t dim) {
  accept_only(is_inexact(x.dtype()), "not implemented for ", x.dtype());
  return convert(scan(widen(x), dim, -kInfinity, log_add_exp), x.dtype());
});

LOWER("cumsum", [](Op& op, Value x, int64_t dim) {
  return scan(accumulator(x, op.result().dtype), dim, 0, plus);
});
LOWER("cumprod", [](Op& op, Value x, int64_t dim) {
  return scan(accumulator(x, op.result().dtype), dim, 1, times);
});

}  // namespace
}  // namespace torch_tpu::ops
