// The dense work beneath sparse tensors. Each result's size follows from its operands' sizes.
#include "base/policy.h"
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

// The columns of a matrix of indices in lexicographic order.
struct SortedColumns {
  SortedColumns(Value indices, bool fit_32_bits) {
    require(indices.rank() == 2 && is_integer(indices.dtype()), "expected a matrix of indices");
    order = iota(indices.builder(), {index_type(indices.size(1)), {indices.size(1)}}, 0);
    begins = eq(order, 0);
    for (int64_t axis = 0; axis < indices.size(0); ++axis) {
      lines.push_back(convert(flatten(slice_in_dim(indices, 0, axis, axis + 1)),
                              fit_32_bits ? DType::I32 : DType::I64));
    }
    if (indices.numel() == 0) return;
    lines.push_back(order);
    lines = sort(lines, 0, [](const Values& a, const Values& b) {
      Value less = a[a.size() - 2] < b[a.size() - 2];
      for (size_t i = a.size() - 2; i-- > 0;) less = (a[i] < b[i]) | (eq(a[i], b[i]) & less);
      return less;
    });
    order = lines.back();
    lines.pop_back();
    for (Value line : lines) begins = begins | ne(line, pad_in_dim(line, 0, 0, 1, -1));
  }

  Values lines;
  Value order;   // where each was
  Value begins;  // whether it differs from the one before
};

// Each column's place among the distinct columns.
Value distinct_ranks(Value indices, bool fit_32_bits) {
  const SortedColumns sorted(indices, fit_32_bits);
  const Value ranks = scan(convert(sorted.begins, sorted.order.dtype()), 0, 0, plus) - 1;
  if (ranks.numel() == 0) return ranks;
  return scatter(full_like(ranks, 0), as_coordinates(sorted.order), ranks, {.indexed = {0}},
                 replace);
}
LOWER("torch_tpu::distinct_ranks", [](Value indices, bool fit_32_bits) {
  return convert(distinct_ranks(indices, fit_32_bits), DType::I64);
});

// For each entry, the sum of all that have its index. 16-bit floats give float32.
LOWER("torch_tpu::sum_duplicates", [](Value indices, Value values, bool fit_32_bits) {
  const Value at = as_coordinates(distinct_ranks(indices, fit_32_bits));
  const Addressing rows = slices_along(0, values.rank(), 1);
  return gather(scatter(full_like(widen(values), 0), at, widen(values), rows, plus), at, rows);
});

// The entries in order, and which are the first of their index. Those have the sums, and the others
// zeros. 16-bit floats give float32.
LOWER("torch_tpu::merge_duplicates", [](Value indices, Value values, bool fit_32_bits) {
  const SortedColumns sorted(indices, fit_32_bits);
  const Value firsts = scan(select(sorted.begins, iota_like(sorted.order, 0), 0), 0, 0, maximum);
  const Value at = scatter(full_like(firsts, 0), as_coordinates(sorted.order), firsts,
                           {.indexed = {0}}, replace);
  Values lines;
  for (Value line : sorted.lines) lines.push_back(reshape(line, {1, line.numel()}));
  return Values{concatenate(lines, 0),
                scatter(full_like(widen(values), 0), as_coordinates(at), widen(values),
                        slices_along(0, values.rank(), 1), plus),
                sorted.begins};
});

LOWER("_convert_indices_from_coo_to_csr", [](Value rows, int64_t size, bool narrow) {
  const Value zeros = full(rows.builder(), {index_type(rows.numel()), {size + 1}}, 0);
  const Value at = as_coordinates(convert(flatten(rows), index_type(size + 1)) + 1);
  const Value ones = full(rows.builder(), {zeros.dtype(), {rows.numel()}}, 1);
  return convert(scan(scatter(zeros, at, ones, {.indexed = {0}}, plus), 0, 0, plus),
                 narrow ? DType::I32 : DType::I64);
});

// The axes before the last are batches, whose coordinates come first.
LOWER("_convert_indices_from_csr_to_coo", [](Value starts, Value columns, bool narrow, bool flip) {
  const int64_t last = columns.rank() - 1;
  const DType dtype = index_type(std::max(columns.size(last), starts.size(last)));
  Values lines;
  for (int64_t axis = 0; axis < last; ++axis) lines.push_back(iota_like(columns, axis));
  lines.push_back(segment_ids(convert(starts, dtype), columns.size(last)));
  lines.insert(flip ? lines.end() - 1 : lines.end(), columns);
  for (Value& line : lines)
    line = reshape(convert(line, narrow ? DType::I32 : DType::I64), {1, columns.numel()});
  return concatenate(lines, 0);
});

Value gathered_rows(Value matrix, Value positions) {
  return widen(gather(matrix, as_coordinates(positions), slices_along(0, 2, 1)));
}

// Folds `step` over blocks of the entries, so that the rows of `width` that it gathers for them
// stay bounded. It gets the state, the block's start and its part of each of `lines`. The last
// block is filled with -1, which a scatter skips.
Value over_entries(Value state, Values lines, int64_t width,
                   const std::function<Value(Value, Value, const Values&)>& step) {
  const int64_t entries = lines[0].numel();
  const int64_t block = std::max<int64_t>(policy::kMostGatheredElements / width, 1);
  if (entries <= block) return step(state, {}, lines);
  const int64_t blocks = (entries + block - 1) / block;
  for (Value& line : lines) {
    const int64_t fill = line.dtype() == DType::Bool ? 0 : -1;
    line = pad_in_dim(line, fill, 0, 0, blocks * block - entries);
  }
  return for_loop(blocks, {state}, [&](Value i, const Values& so_far) {
    const Value start = convert(i, index_type(blocks * block)) * block;
    Values parts;
    for (Value line : lines) parts.push_back(dynamic_slice_in_dim(line, 0, start, block));
    return Values{step(so_far[0], start, parts)};
  })[0];
}

// The product of a matrix that is given by its entries and a dense one, in the shape of `result`.
LOWER("torch_tpu::sparse_product",
      [](Op& op, const Type& result, Value rows, Value columns, Value values, Value dense) {
        Value sums = full(op.builder(), {widened(dense.dtype()), result.dims}, 0);
        const Values lines{checked_index(op, rows, sums.size(0)),
                           checked_index(op, columns, dense.size(0)), widen(values)};
        if (sums.numel() > 0 && dense.numel() > 0) {
          sums = over_entries(sums, lines, dense.size(1), [&](Value to, Value, const Values& part) {
            const Value terms = gathered_rows(dense, part[1]);
            return scatter(to, as_coordinates(part[0]), terms * along(part[2], terms, 0),
                           slices_along(0, 2, 1), plus);
          });
        }
        return convert(sums, dense.dtype());
      });

// For each entry, the dot product of a row of `a` and a row of `b`.
LOWER("torch_tpu::sampled_product", [](Op& op, Value rows, Value columns, Value a, Value b) {
  const Values lines{checked_index(op, rows, a.size(0)), checked_index(op, columns, b.size(0))};
  Value dots = full(op.builder(), {widened(a.dtype()), rows.dims()}, 0);
  if (a.numel() > 0 && b.numel() > 0) {
    dots = over_entries(dots, lines, a.size(1), [&](Value to, Value start, const Values& part) {
      const Value found = reduce_sum(gathered_rows(a, part[0]) * gathered_rows(b, part[1]), {1});
      if (!start) return found;
      const Value at = convert(iota_like(found, 0), start.dtype()) + start;
      return scatter(to, as_coordinates(at), found, {.indexed = {0}}, replace);
    });
  }
  return convert(dots, a.dtype());
});

}  // namespace
}  // namespace torch_tpu::ops
