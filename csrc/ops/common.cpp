#include "ops/common.h"

#include <algorithm>

#include "ops/permutations.h"

namespace torch_tpu::ops {

DType widened(DType dtype) { return is_float(dtype) && byte_size(dtype) < 4 ? DType::F32 : dtype; }

int64_t wrap_dim(int64_t dim, int64_t rank) {
  rank = std::max<int64_t>(rank, 1);
  require<Error::Kind::Index>(dim >= -rank && dim < rank,
                              "Dimension out of range (expected to be in range of [", -rank, ", ",
                              rank - 1, "], but got ", dim, ')');
  return dim < 0 ? dim + rank : dim;
}

Dims wrap_dims(const std::optional<Dims>& dims, int64_t rank) {
  if (!dims || dims->empty()) return range(rank);
  Dims axes;
  for (int64_t dim : *dims) axes.push_back(wrap_dim(dim, rank));
  std::ranges::sort(axes);
  require(std::ranges::adjacent_find(axes) == axes.end(), "a dim appears multiple times in ",
          *dims);
  return rank == 0 ? Dims{} : axes;
}

Dims expand_param(const Dims& values, size_t count) {
  if (values.size() == 1) return Dims(count, values[0]);
  require(values.size() == count, "expected one value or ", count, ", but got ", values);
  return values;
}

Value unreduce(Value reduced, Value x, const Dims& axes) {
  const Dims rest = other_axes(x.rank(), axes);
  return broadcast_in_dim(reshape(reduced, take(x.dims(), rest)), x.dims(), rest);
}

Dims kept_dims(Dims dims, const Dims& axes) {
  for (int64_t axis : axes) dims.at(axis) = 1;
  return dims;
}

Value along(Value vector, Value x, int64_t axis) {
  return broadcast_in_dim(reshape(vector, {x.size(axis)}), x.dims(), {axis});
}

int64_t count(Value x, const Dims& axes) { return product(take(x.dims(), axes)); }

Value mean(Value x, const Dims& axes) { return reduce_sum(x, axes) / count(x, axes); }

// The corrected two-pass algorithm. The first sum's rounding grows with the mean. The offsets from
// it are small, so their own mean is that error, and is found in the same pass as their squares.
Spread spread_over(Value x, const Dims& axes) {
  const auto squared = [](Value v) { return real(v * conj(v)); };
  const Value rough = mean(x, axes);
  const Value offset = x - unreduce(rough, x, axes);
  const Value error = mean(offset, axes);
  const Value excess = squared(error) * count(x, axes);
  const Value finite = excess < kInfinity;
  return {select(finite, rough + error, rough),
          maximum(reduce_sum(squared(offset), axes) - select(finite, excess, 0), 0)};
}

Value any(Value mask, const Dims& axes) { return reduce_sum(convert(mask, DType::Bool), axes); }

Value move_axis(Value x, int64_t from, int64_t to) {
  Dims order = other_axes(x.rank(), {from});
  order.insert(order.begin() + to, from);
  return transpose(x, order);
}

Value sign_bit(Value x) {
  return (is_float(x.dtype()) ? bitcast_convert(x, signed_of_size(byte_size(x.dtype()))) : x) < 0;
}

// XLA's float32 polynomial may level off short of 1, and GELU multiplies what is missing by x.
Value erf(Value x) {
  constexpr double kLevel = 3.8325;  // from here on, erf is within one rounding of 1
  const Value y = chlo("chlo.erf", {x});
  return x.dtype() == DType::F32 ? select(abs(x) > kLevel, sign(x), y) : y;
}

Value log_add_exp(Value a, Value b) {
  if (is_complex(a.dtype())) {
    const Value larger = select(real(a) >= real(b), a, b);
    const Value smaller = select(real(a) >= real(b), b, a);
    return select(eq(real(smaller), -kInfinity), larger, larger + log1p(exp(smaller - larger)));
  }
  // Equal infinities have no difference.
  return maximum(a, b) + log1p(exp(-abs(select(eq(a, b), 0, a - b))));
}

Values for_loop(const Term& trips, Values state,
                const std::function<Values(Value, const Values&)>& step) {
  state.push_back(constant(state[0].builder(), DType::I32, 0));
  state = while_loop(
      state, [&](const Values& s) { return s.back() < trips; },
      [&](const Values& s) {
        Values next = step(s.back(), s);
        next.push_back(s.back() + 1);
        return next;
      });
  state.pop_back();
  return state;
}

// XLA rewrites a window as long as its axis into a tree.
Value scan(Value x, int64_t dim, const Term& init, const Combiner& combine) {
  const int64_t axis = wrap_dim(dim, x.rank());
  if (x.numel() <= 1) return x;
  Window window = Window{}.completed(x.rank());
  window.sizes[axis] = x.size(axis);
  window.low[axis] = x.size(axis) - 1;
  return reduce_window(x, init, window, combine);
}

Value segment_ids(Value starts, int64_t length) {
  const int64_t last = starts.rank() - 1;
  Type type = starts.type();
  type.dims[last] = length;
  Value marks = full(starts.builder(), type, 0);
  if (marks.numel() > 0) {
    marks = scatter(marks, as_coordinates(starts), full_like(starts, 1),
                    elements_along(last, starts.rank()), plus);
  }
  return scan(marks, last, 0, plus) - 1;
}

Addressing slices_along(int64_t axis, int64_t rank, int64_t index_rank) {
  return {.indexed = {axis},
          .window = other_axes(rank - 1 + index_rank, range(axis, axis + index_rank))};
}

Addressing elements_along(int64_t axis, int64_t rank) {
  const Dims others = other_axes(rank, {axis});
  return {.indexed = {axis}, .batching = others, .index_batching = others};
}

Value annotated(Value x, std::string_view topic) {
  if (const Values facts = x.builder().annotation(x, topic); !facts.empty()) return facts[0];
  if (const Instruction* step = x.builder().made_by(x, "stablehlo.reshape")) {
    const Value fact = annotated(step->operands[0], topic);
    return fact ? reshape(fact, x.dims()) : fact;
  }
  if (const Instruction* step = x.builder().made_by(x, "stablehlo.transpose")) {
    const Value fact = annotated(step->operands[0], topic);
    return fact ? transpose(fact, step->axes) : fact;
  }
  return {};
}

Value rounded_if_cheaper(Value x) {
  const Value rounded = annotated(x, kRounded);
  return rounded ? rounded : x;
}

Reducer extreme_with_position(bool largest) {
  return [largest](const Values& a, const Values& b) {
    Value better = largest ? a[0] > b[0] : a[0] < b[0];
    Value tied = eq(a[0], b[0]);
    if (is_float(a[0].dtype())) {
      better = better | (is_nan(a[0]) & ~is_nan(b[0]));
      tied = tied | (is_nan(a[0]) & is_nan(b[0]));
    }
    const Value first = better | (tied & (a[1] < b[1]));
    return Values{select(first, a[0], b[0]), select(first, a[1], b[1])};
  };
}

Value checked_index(Op& op, Value index, int64_t size, bool allow_negative) {
  require(index.dtype() == DType::I64 || index.dtype() == DType::I32,
          "expected indices of dtype Long or Int, but got ", index.dtype());
  // A step's writes wait for its last check, and all gradients are held until then. So no check
  // should wait for a sort that a backward pass repeats.
  if (are_sorted_places(index, size)) return convert(index, index_type(size));
  if (index_type(size) == DType::I64) index = convert(index, DType::I64);
  const Value each = in_any_order(index);
  op.check((each >= (allow_negative ? -size : 0)) & (each < size), Error::Kind::Bounds,
           str("index out of range for a dimension of size ", size));
  index = convert(index, index_type(size));
  return allow_negative ? select(index < 0, index + size, index) : index;
}

Value as_coordinates(Value index) { return reshape(index, concat(index.dims(), {1})); }

Precision precision_for(DType dtype, Precision float32) {
  switch (real_type(dtype)) {
    case DType::F32:
      return float32;
    case DType::F64:
      return Precision::Highest;
    case DType::F16:
      return Precision::High;  // two bfloat16 parts hold float16's 11 bits
    default:
      return Precision::Default;
  }
}

}  // namespace torch_tpu::ops
