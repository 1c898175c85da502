// Sorting and selection by order. NaN counts as larger than every number.
#include <bit>
#include <cmath>

#include "ops/exact.h"

namespace torch_tpu::ops {
namespace {

Values sorted(Value input, int64_t dim, bool descending) {
  const Value x = at_least_1d(input);
  const int64_t axis = wrap_dim(dim, x.rank());
  return sort({x, iota_like(x, axis)}, axis, [&](const Values& left, const Values& right) {
    const Value a = descending ? right[0] : left[0];
    const Value b = descending ? left[0] : right[0];
    return is_float(a.dtype()) ? (a < b) | (is_nan(b) & ~is_nan(a)) : a < b;
  });
}
LOWER("sort.stable", [](Value x, std::optional<bool> /*stable*/, int64_t dim, bool descending) {
  return sorted(x, dim, descending);
});

Values topk(Value input, int64_t k, int64_t dim, bool largest) {
  accept_only(input.dtype() != DType::Bool, "not implemented for Bool");
  const Value x = at_least_1d(input);
  const int64_t axis = wrap_dim(dim, x.rank());
  if (widened(x.dtype()) != DType::F32 || x.numel() == 0 || k == 0) {
    const Values all = sorted(x, axis, largest);
    return {slice_in_dim(all[0], axis, 0, k), slice_in_dim(all[1], axis, 0, k)};
  }
  // top_k compiles far faster than a sort, but orders by bits, in which NaN has a sign.
  const Dims order = concat(other_axes(x.rank(), {axis}), {axis});
  const Value keys = select(is_nan(x), kNan, widen(x));
  const Values best = top_k(transpose(largest ? keys : -keys, order), k);
  return {transpose(largest ? best[0] : -best[0], inverse(order)),
          transpose(best[1], inverse(order))};
}
LOWER("topk", topk);

// For each row, the least of its scores at which the weights of those up to it pass `mass`, or else
// its largest. It halves a range of bit patterns, which takes 32 passes and no sort.
Value weighted_quantile(Value scores, Value weights, Value mass) {
  require(scores.dtype() == DType::F32 && scores.rank() == 2 && scores.size(1) > 0 &&
              weights.type() == scores.type() && mass.type() == Type{DType::F32, {scores.size(0)}},
          "expected matrices of float32 scores and weights, and a mass for each row");
  // Orders floats as integers, and is its own inverse.
  const auto flipped = [](Value bits) { return select(bits < 0, bits ^ INT32_MAX, bits); };
  const Value keys = flipped(bitcast_convert(select(eq(scores, 0), 0, scores), DType::I32));
  const Values ends{reduce_min(keys, {1}), reduce_max(keys, {1})};
  const Values found = for_loop(32, ends, [&](Value, const Values& range) {
    const Value middle = (range[0] & range[1]) + shift_right_arithmetic(range[0] ^ range[1], 1);
    const Value below = select(keys <= unreduce(middle, keys, {1}), weights, 0);
    const Value is_short = (reduce_sum(below, {1}) <= mass) & (middle < range[1]);
    return Values{select(is_short, middle + 1, range[0]), select(is_short, range[1], middle)};
  });
  return bitcast_convert(flipped(found[1]), DType::F32);
}
LOWER("torch_tpu::weighted_quantile", weighted_quantile);

// One element of each line along `dim`, and where it was. `choose` gives its rank from the sorted
// lines.
Values order_statistic(Value input, int64_t dim, bool keepdim,
                       const std::function<Value(Value, int64_t)>& choose) {
  const int64_t axis = wrap_dim(dim, input.rank());
  require<Error::Kind::Index>(at_least_1d(input).size(axis) > 0,
                              "Expected reduction dim to have non-zero size");
  Values results = sorted(input, axis, false);
  const Value line = results[0];
  const Value chosen = eq(iota_like(line, axis), choose(line, axis));
  const Dims dims = keepdim && input.rank() > 0
                        ? kept_dims(line.dims(), {axis})
                        : take(line.dims(), other_axes(line.rank(), {axis}));
  for (Value& result : results) {
    result = reshape(reduce_max(select(chosen, result, lowest(result.dtype())), {axis}), dims);
  }
  return {results[0], convert(results[1], DType::I64)};
}

LOWER("kthvalue", [](Value x, int64_t k, int64_t dim, bool keepdim) {
  accept_only(x.dtype() != DType::Bool, "not implemented for Bool");
  return order_statistic(x, dim, keepdim, [&](Value line, int64_t axis) {
    require(k >= 1 && k <= line.size(axis), "selected number k out of range");
    return constant(line.builder(), index_type(line.size(axis)), k - 1);
  });
});

template <bool kIgnoreNan>
Values median(Value x, int64_t dim, bool keepdim) {
  accept_only(x.dtype() != DType::Bool, "not implemented for Bool");
  return order_statistic(x, dim, keepdim, [](Value line, int64_t axis) {
    const int64_t size = line.size(axis);
    const Value numbers = reduce_sum(convert(~is_nan(line), index_type(size)), {axis});
    const Value rank = kIgnoreNan ? (select(eq(numbers, 0), size, numbers) - 1) / 2
                                  : select(numbers < size, numbers, (size - 1) / 2);
    return unreduce(rank, line, {axis});
  });
}
LOWER("median.dim", median<false>);
LOWER("nanmedian.dim", median<true>);
LOWER("median", [](Value x) { return median<false>(flatten(x), 0, false)[0]; });
LOWER("nanmedian", [](Value x) { return median<true>(flatten(x), 0, false)[0]; });

// The last element of the first of the longest runs.
LOWER("mode", [](Value x, int64_t dim, bool keepdim) {
  return order_statistic(x, dim, keepdim, [](Value line, int64_t axis) {
    const Value place = iota_like(line, axis);
    const Value starts = select(ne(line, pad_in_dim(line, 0, axis, 1, -1)), place, 0);
    const Value run = place - scan(starts, axis, 0, maximum);
    const Value longest = eq(run, unreduce(reduce_max(run, {axis}), run, {axis}));
    return unreduce(reduce_min(select(longest, place, highest(place.dtype())), {axis}), run,
                    {axis});
  });
});

// A binary search of each line of `lines` for each of the `values` in the same line.
Value search(Value lines, Value values, bool narrow, bool right) {
  require(lines.rank() > 0 && lines.dtype() != DType::Bool, "expected boundaries with an axis");
  const int64_t axis = lines.rank() - 1;
  const int64_t size = lines.size(axis);
  const Value keys = axis == 0 ? flatten(values) : values;
  require(kept_dims(keys.dims(), {axis}) == kept_dims(lines.dims(), {axis}),
          "the leading dimensions must match");
  Value found = full(lines.builder(), {index_type(size), keys.dims()}, 0);
  if (size > 0) {
    const auto levels = std::bit_width(static_cast<uint64_t>(size));
    found = for_loop(levels, {found, full_like(found, size)}, [&](Value, const Values& s) {
      const Value middle = s[0] + (s[1] - s[0]) / 2;
      const Value bound = gather(lines, as_coordinates(middle), elements_along(axis, lines.rank()));
      const Value before = (s[0] >= s[1]) | (right ? bound > keys : bound >= keys);
      return Values{select(before, s[0], middle + 1), select(before, middle, s[1])};
    })[0];
  }
  return reshape(convert(found, narrow ? DType::I32 : DType::I64), values.dims());
}

LOWER("searchsorted.Tensor searchsorted.Scalar",
      [](Op& op, Operand sequence, Operand values, bool narrow, bool right,
         std::optional<std::string_view> side, std::optional<Value> sorter) {
        require(!side || *side == "right" || (*side == "left" && !right), "bad side");
        Value lines = sequence.to(op.operation().common);
        if (sorter) {
          require(sorter->type() == Type{DType::I64, lines.dims()}, "bad sorter");
          op.check((*sorter >= 0) & (*sorter < lines.size(-1)), Error::Kind::Runtime,
                   "sorter index out of range");
          lines = gather(lines, as_coordinates(convert(*sorter, index_type(lines.size(-1)))),
                         elements_along(lines.rank() - 1, lines.rank()));
        }
        return search(lines, values.to(lines.dtype()), narrow, right || side == "right");
      });

LOWER("bucketize.Tensor bucketize.Scalar",
      [](Op& op, Operand values, Operand boundaries, bool narrow, bool right) {
        const Value line = boundaries.to(op.operation().common);
        require(line.rank() == 1, "boundaries tensor must be 1 dimension");
        return search(line, values.to(line.dtype()), narrow, right);
      });

// The order that sorts the rows lexicographically: a stable sort by each column, from the last.
LOWER("torch_tpu::row_order", [](Value rows) {
  const Value places = iota(rows.builder(), {index_type(rows.size(0)), {rows.size(0)}}, 0);
  const Value order = for_loop(rows.size(1), {places}, [&](Value i, const Values& s) {
    const Value column = flatten(dynamic_slice_in_dim(rows, 1, (rows.size(1) - 1) - i, 1));
    const Value keys = gather(column, as_coordinates(s[0]), {.indexed = {0}});
    return Values{gather(s[0], as_coordinates(sorted(keys, 0, false)[1]), {.indexed = {0}})};
  })[0];
  return convert(order, DType::I64);
});

// How often each number below `bins` stands in the vector.
Value count_each(const Op& op, Value numbers, int64_t bins) {
  // A TPU scatters one element at a time, and compares a thousand at once.
  constexpr int64_t kMostComparedBins = 1024;
  const DType dtype = index_type(numbers.numel());
  if (op.target().has_matrix_unit && bins <= kMostComparedBins) {
    const Value each = broadcast_in_dim(numbers, {bins, numbers.numel()}, {1});
    return reduce_sum(convert(eq(each, iota_like(each, 0)), dtype), {1});
  }
  return scatter(full(op.builder(), {dtype, {bins}}, 0), as_coordinates(numbers),
                 full(op.builder(), {dtype, numbers.dims()}, 1), {.indexed = {0}}, plus);
}

// As on CUDA, it also takes integers.
LOWER("histc", [](Op& op, Value input, int64_t bins, Number from, Number to) {
  accept_only(is_float(input.dtype()) || is_integer(input.dtype()), "not implemented for ",
              input.dtype());
  require(bins > 0 && from.real <= to.real && std::isfinite(to.real - from.real),
          "bad bins or range");
  const Value x =
      flatten(convert(input, is_integer(input.dtype()) ? DType::I64 : widened(input.dtype())));
  const bool given = from.real != to.real || x.numel() == 0;
  Value low = given ? scalar_like(x, from.real) : reduce_min(x, {0});
  Value high = given ? scalar_like(x, to.real) : reduce_max(x, {0});
  if (!given && is_float(x.dtype())) {
    op.check((low > -kInfinity) & (high < kInfinity), Error::Kind::Runtime,
             "the range is not finite");
  }
  const Value margin = convert(eq(low, high), x.dtype());
  low = low - margin;
  high = high + margin;
  const Value place = exact_quotient(op, (x - low) * bins, high - low);
  const Value bin = minimum(convert(place, DType::I32), bins - 1);
  return convert(count_each(op, select((x >= low) & (x <= high), bin, bins), bins), input.dtype());
});

}  // namespace
}  // namespace torch_tpu::ops
