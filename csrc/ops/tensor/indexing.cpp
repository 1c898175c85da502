// Reading and writing at positions that tensors give.
#include <algorithm>

#include "ops/common.h"
#include "ops/overwrite.h"
#include "ops/permutations.h"

namespace torch_tpu::ops {
namespace {

// The slices of a tensor that a vector of positions names along one dimension.
class Slices {
 public:
  Slices(Op& op, Value x, int64_t dim, Value index, bool allow_negative = false)
      : op_(&op),
        x_(at_least_1d(x)),
        index_(index),
        axis_(wrap_dim(dim, x.rank())),
        dims_(x_.dims()) {
    require<Error::Kind::Index>(index.rank() <= 1, "Index is supposed to be a vector");
    at_ = as_coordinates(checked_index(op, at_least_1d(index), x_.size(axis_), allow_negative));
    dims_[axis_] = index.numel();
  }

  const Dims& dims() const { return dims_; }
  Value read() const { return gather(x_, at_, slices_along(axis_, x_.rank(), 1)); }
  Value write(Value updates, const Combiner& combine) const {
    if (dims_[axis_] == 1 && x_.numel() > 0) {
      // One position, as in a cache of keys and values, is updated in place.
      const Value start = reshape(at_, {});
      const Value old = dynamic_slice_in_dim(x_, axis_, start, 1);
      Values starts(x_.rank(), scalar_like(start, 0));
      starts[axis_] = start;
      return overwrite(*op_, x_, combine(old, reshape(updates, dims_)), starts);
    }
    if (names_each_evenly(*op_, index_, x_.size(axis_)))
      return scatter_evenly(x_, axis_, flatten(at_), reshape(updates, dims_), combine);
    return scatter(x_, at_, reshape(updates, dims_), slices_along(axis_, x_.rank(), 1), combine);
  }

 private:
  const Op* op_;
  Value x_, index_, at_;
  int64_t axis_;
  Dims dims_;
};

LOWER("index_select", [](Op& op, Value x, int64_t dim, Value index) {
  const Value picked = Slices(op, x, dim, index).read();
  return x.rank() == 0 ? reshape(picked, {}) : picked;
});

LOWER("index_copy", [](Op& op, Value x, int64_t dim, Value index, Value source) {
  return Slices(op, x, dim, index).write(source, replace);
});

LOWER("index_add", [](Op& op, Value x, int64_t dim, Value index, Value source, Factor alpha) {
  return Slices(op, widen(x), dim, index).write(alpha * widen(source), plus);
});

Value index_fill(Op& op, Value x, int64_t dim, Value index, Operand fill) {
  require(index.dtype() == DType::I64 && (fill.is_number() || fill.tensor().rank() == 0),
          "expected Long indices and a 0-dimensional value");
  const Slices slices(op, x, dim, index, true);
  return reshape(slices.write(broadcast_to(fill.to(x.dtype()), slices.dims()), replace), x.dims());
}
LOWER("index_fill_.int_Scalar index_fill_.int_Tensor", index_fill);

// The elements that gather and scatter name: `index` replaces one coordinate and keeps the others.
class Elements {
 public:
  Elements(Op& op, Value x, int64_t dim, Value index) : x_(at_least_1d(x)) {
    const int64_t axis = wrap_dim(dim, x.rank());
    at_ = as_coordinates(checked_index(op, at_least_1d(index), x_.size(axis)));
    dims_ = at_least_1d(index).dims();
    Dims limits = dims_;
    limits.at(axis) = x_.size(axis);
    part_ = corner(x_, limits);
    addressing_ = elements_along(axis, x_.rank());
  }

  Value read() const { return gather(part_, at_, addressing_); }
  Value write(Value source, const Combiner& combine) const {
    const Value updates = source.rank() == 0 ? broadcast_to(source, dims_) : corner(source, dims_);
    const Values origin(x_.rank(), constant(x_.builder(), DType::I32, 0));
    return dynamic_update_slice(x_, scatter(part_, at_, updates, addressing_, combine), origin);
  }

 private:
  static Value corner(Value x, const Dims& limits) { return slice(x, Dims(x.rank()), limits); }

  Value x_, part_, at_;
  Dims dims_;
  Addressing addressing_;
};

LOWER("gather", [](Op& op, Value x, int64_t dim, Value index) {
  return index.numel() == 0 ? full(op.builder(), op.result(), 0)
                            : Elements(op, x, dim, index).read();
});

LOWER("scatter.src scatter.value", [](Op& op, Value x, int64_t dim, Value index, Operand source) {
  return index.numel() == 0 ? x : Elements(op, x, dim, index).write(source.to(x.dtype()), replace);
});

LOWER("scatter_add", [](Op& op, Value x, int64_t dim, Value index, Value source) {
  return index.numel() == 0 ? x : Elements(op, widen(x), dim, index).write(widen(source), plus);
});

// `write(x, source, combine)` scatters into a tensor like `x`.
Value reduce_into(Value input, Value source, std::string_view how, bool include_self,
                  const auto& write) {
  const Value x = widen(input);
  source = convert(source, x.dtype());
  Combiner combine = plus;
  Term identity = 0;
  if (how == "prod" || how == "multiply") {
    combine = times;
    identity = 1;
  } else if (how == "amax" || how == "max") {
    combine = maximum;
    identity = lowest(x.dtype());
  } else if (how == "amin" || how == "min") {
    combine = minimum;
    identity = highest(x.dtype());
  }
  const Value total =
      write(include_self ? x : write(x, full_like(source, identity), replace), source, combine);
  if (how != "mean") return total;
  const Value counts =
      maximum(write(full(x.builder(), {DType::I32, x.dims()}, include_self ? 1 : 0),
                    full(x.builder(), {DType::I32, source.dims()}, 1), plus),
              1);
  const Value divisor = convert(counts, x.dtype());
  if (is_inexact(x.dtype())) return total / divisor;
  return total / divisor - convert(remainder(total, divisor) < 0, x.dtype());
}

Value scatter_reduce(Op& op, Value x, int64_t dim, Value index, Operand source,
                     std::string_view how, bool include_self) {
  if (index.numel() == 0) return x;
  return reduce_into(x, source.to(x.dtype()), how, include_self,
                     [&](Value into, Value updates, const Combiner& combine) {
                       return Elements(op, into, dim, index).write(updates, combine);
                     });
}
LOWER("scatter_reduce.two", scatter_reduce);
LOWER("scatter.reduce scatter.value_reduce",
      [](Op& op, Value x, int64_t dim, Value index, Operand source, std::string_view how) {
        return scatter_reduce(op, x, dim, index, source, how, true);
      });

LOWER("index_reduce", [](Op& op, Value x, int64_t dim, Value index, Value source,
                         std::string_view how, bool include_self) {
  return reduce_into(x, source, how, include_self,
                     [&](Value into, Value updates, const Combiner& combine) {
                       return Slices(op, into, dim, index).write(updates, combine);
                     });
});

Slices flat_places(Op& op, Value x, Value index) {
  require(index.dtype() == DType::I64, "Expected a long tensor for index");
  return {op, flatten(x), 0, flatten(index), true};
}
LOWER("take", [](Op& op, Value x, Value index) {
  return reshape(flat_places(op, x, index).read(), index.dims());
});
LOWER("put_", [](Op& op, Value x, Value index, Value source, bool accumulate) {
  return reshape(flat_places(op, x, index).write(source, accumulate ? plus : replace), x.dims());
});

LOWER("masked_scatter_", [](Op& op, Value x, Value mask, Value source) {
  require(mask.dtype() == DType::Bool && source.dtype() == x.dtype(),
          "expected a boolean mask and one dtype");
  const Value chosen = flatten(broadcast_to(mask, x.dims()));
  const Value taken = scan(convert(chosen, index_type(x.numel())), 0, 0, plus);
  op.check(taken <= std::min(source.numel(), x.numel()), Error::Kind::Runtime,
           "Number of elements of source < number of ones in mask");
  if (source.numel() == 0) return x;
  return reshape(
      select(chosen, gather(flatten(source), as_coordinates(taken - 1), {.indexed = {0}}),
             flatten(x)),
      x.dims());
});

// NumPy's advanced indexing. Boolean masks have already become positions.
class Advanced {
 public:
  Advanced(Op& op, Value x, const Indices& indices) : op_(&op) {
    require<Error::Kind::Index>(std::ssize(indices) <= x.rank(), "too many indices");
    Dims common;
    Dims& axes = addressing_.indexed;
    for (int64_t axis = 0; axis < std::ssize(indices); ++axis) {
      if (const auto& index = indices[axis]) {
        axes.push_back(axis);
        common = broadcast_shapes(common, index->dims());
      }
    }
    accept_only(!axes.empty(), "at least one index must be provided");
    Values coordinates;
    for (int64_t axis : axes) {
      const Value index = broadcast_to(indices[axis].value_or(Value{}), common);
      coordinates.push_back(as_coordinates(
          convert(checked_index(op, index, x.size(axis), true), index_type(x.numel()))));
    }
    at_ = concatenate(coordinates, std::ssize(common));
    if (axes.size() == 1) lone_index_ = indices[axes[0]].value_or(Value{});

    // The indices' axes stand where the indexed ones did if those are adjacent, and otherwise
    // first.
    const int64_t place = axes.back() - axes[0] + 1 == std::ssize(axes) ? axes[0] : 0;
    dims_ = take(x.dims(), other_axes(x.rank(), axes));
    dims_.insert(dims_.begin() + place, common.begin(), common.end());
    addressing_.window = other_axes(std::ssize(dims_), range(place, place + std::ssize(common)));
  }

  Value read(Value x) const { return gather(x, at_, addressing_); }
  Value write(Value x, Value values, const Combiner& combine) const {
    const int64_t axis = addressing_.indexed[0];
    if (lone_index_ && names_each_evenly(*op_, lone_index_, x.size(axis)))
      return scatter_evenly(x, axis, flatten(at_), broadcast_to(values, dims_), combine);
    return scatter(x, at_, broadcast_to(values, dims_), addressing_, combine);
  }

 private:
  const Op* op_;
  Value lone_index_, at_;
  Dims dims_;
  Addressing addressing_;
};

LOWER("index.Tensor",
      [](Op& op, Value x, const Indices& indices) { return Advanced(op, x, indices).read(x); });

Value index_put(Op& op, Value x, const Indices& indices, Operand values, bool accumulate) {
  require(values.is_number() || values.tensor().dtype() == x.dtype(),
          "Index put requires the source and destination dtypes match");
  const Advanced places(op, x, indices);
  if (!accumulate) return places.write(x, values.to(x.dtype()), replace);
  return convert(places.write(widen(x), widen(values.to(x.dtype())), plus), x.dtype());
}
LOWER("_index_put_impl_", index_put);

// The positions of the first `size` elements that are not zero.
Value nonzero(Op& op, Value x, int64_t size, int64_t fill) {
  require(size >= 0, "size must be non-negative");
  const Type result{DType::I64, {size, x.rank()}};
  if (result.numel() == 0 || x.numel() == 0) return full(op.builder(), result, fill);
  const Value mask = flatten(convert(x, DType::Bool));
  const Value positions = iota_like(mask, 0);
  const Value ranks = scan(convert(mask, positions.dtype()), 0, 0, plus);
  const Value found =
      scatter(full(op.builder(), {positions.dtype(), {size}}, -1),
              as_coordinates(select(mask, ranks - 1, size)), positions, {.indexed = {0}}, replace);
  Values columns;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Value column = remainder(found / count(x, range(axis + 1, x.rank())), x.size(axis));
    columns.push_back(as_coordinates(select(found < 0, fill, convert(column, DType::I64))));
  }
  return concatenate(columns, 1);
}
LOWER("nonzero_static", nonzero);

}  // namespace
}  // namespace torch_tpu::ops
