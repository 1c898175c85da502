#include <algorithm>

#include "hlo/attributes.h"
#include "hlo/ops.h"

namespace torch_tpu::hlo {
namespace {

void check_rank(std::string_view op, Value x, size_t count) {
  require(x.dims().size() == count, op, ": got ", count, " entries for ", x.type());
}

void check_starts(std::string_view op, Value x, const Values& starts, const Dims& sizes) {
  check_rank(op, x, starts.size());
  check_rank(op, x, sizes.size());
  for (size_t i = 0; i < starts.size(); ++i) {
    require(starts[i].rank() == 0 && is_integer(starts[i].dtype()), op, ": bad start index");
    check_same_dtype(op, starts[0], starts[i]);
    require(sizes[i] <= x.dims()[i], op, ": ", sizes, " does not fit in ", x.dims());
  }
}

Dims one_axis(Value x, int64_t axis, int64_t value, int64_t elsewhere) {
  check_axes("axis", {axis}, x.rank());
  Dims values(x.rank(), elsewhere);
  values[axis] = value;
  return values;
}

Values one_start(Value x, int64_t axis, Value start) {
  check_axes("axis", {axis}, x.rank());
  Values starts(x.rank(), scalar_like(start, 0));
  starts[axis] = start;
  return starts;
}

}  // namespace

Value reshape(Value x, Dims dims) {
  require(product(dims) == x.numel(), "shape '", dims, "' is invalid for input of size ",
          x.numel());
  if (const Instruction* earlier = x.builder().made_by(x, "stablehlo.reshape")) {
    x = earlier->operands[0];
  }
  if (dims == x.dims()) return x;
  return x.builder().emit("stablehlo.reshape", {x}, {x.dtype(), std::move(dims)});
}

Value transpose(Value x, Dims permutation) {
  check_rank("transpose", x, permutation.size());
  check_axes("transpose", permutation, x.rank());
  if (const Instruction* earlier = x.builder().made_by(x, "stablehlo.transpose")) {
    permutation = take(earlier->axes, permutation);
    x = earlier->operands[0];
  }
  if (std::ranges::is_sorted(permutation)) return x;
  return x.builder().emit({.op = "stablehlo.transpose",
                           .operands = {x},
                           .attributes = "permutation = " + array(permutation),
                           .axes = permutation},
                          {{x.dtype(), take(x.dims(), permutation)}})[0];
}

Value broadcast_in_dim(Value x, Dims dims, Dims axes) {
  check_rank("broadcast_in_dim", x, axes.size());
  check_axes("broadcast_in_dim", axes, std::ssize(dims));
  for (size_t i = 0; i < axes.size(); ++i) {
    require(x.dims()[i] == 1 || x.dims()[i] == dims[axes[i]], "The expanded size of the tensor (",
            dims[axes[i]], ") must match the existing size (", x.dims()[i],
            ") at non-singleton dimension ", axes[i], ".  Target sizes: ", dims,
            ".  Tensor sizes: ", x.dims());
  }
  if (const Instruction* earlier = x.builder().made_by(x, "stablehlo.broadcast_in_dim")) {
    axes = take(axes, earlier->axes);
    x = earlier->operands[0];
  }
  if (dims == x.dims() && std::ranges::is_sorted(axes)) return x;
  return x.builder().emit({.op = "stablehlo.broadcast_in_dim",
                           .operands = {x},
                           .attributes = "broadcast_dimensions = " + array(axes),
                           .axes = axes},
                          {{x.dtype(), std::move(dims)}})[0];
}

Value broadcast_to(Value x, const Dims& dims) {
  if (x.dims() == dims) return x;
  const int64_t rank = std::ssize(dims);
  require(x.rank() <= rank, "shape ", x.dims(), " cannot be broadcast to ", dims);
  return broadcast_in_dim(x, dims, range(rank - x.rank(), rank));
}

Value slice(Value x, const Dims& starts, const Dims& limits, Dims strides) {
  if (strides.empty()) strides.assign(x.rank(), 1);
  for (size_t count : {starts.size(), limits.size(), strides.size()}) check_rank("slice", x, count);
  Dims dims;
  for (size_t i = 0; i < starts.size(); ++i) {
    require(0 <= starts[i] && starts[i] <= limits[i] && limits[i] <= x.dims()[i] && strides[i] > 0,
            "slice: ", starts, " to ", limits, " is not within ", x.dims());
    dims.push_back((limits[i] - starts[i] + strides[i] - 1) / strides[i]);
  }
  if (dims == x.dims()) return x;
  // A slice of the last axis goes before a reshape of the others, which may then meet its inverse.
  if (const Instruction* earlier = x.builder().made_by(x, "stablehlo.reshape")) {
    const Value source = earlier->operands[0];
    if (source.rank() > 0 && source.size(-1) == x.size(-1) &&
        std::equal(dims.begin(), dims.end() - 1, x.dims().begin())) {
      return reshape(
          slice_in_dim(source, source.rank() - 1, starts.back(), limits.back(), strides.back()),
          dims);
    }
  }
  return x.builder().emit(
      {.op = "stablehlo.slice",
       .operands = {x},
       .attributes = str("start_indices = ", array(starts), ", limit_indices = ", array(limits),
                         ", strides = ", array(strides)),
       .amounts = concat(concat(starts, strides), limits)},
      {{x.dtype(), dims}})[0];
}

Value slice_in_dim(Value x, int64_t axis, int64_t start, int64_t limit, int64_t stride) {
  const Dims starts = one_axis(x, axis, start, 0);
  Dims limits = x.dims();
  limits[axis] = limit;
  return slice(x, starts, limits, one_axis(x, axis, stride, 1));
}

Value dynamic_slice(Value x, const Values& starts, const Dims& sizes) {
  check_starts("dynamic_slice", x, starts, sizes);
  if (sizes == x.dims()) return x;
  Values operands{x};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return x.builder().emit({.op = "stablehlo.dynamic_slice",
                           .operands = operands,
                           .attributes = "slice_sizes = " + array(sizes),
                           .amounts = sizes},
                          {{x.dtype(), sizes}})[0];
}

Value dynamic_update_slice(Value x, Value update, const Values& starts) {
  check_starts("dynamic_update_slice", x, starts, update.dims());
  check_same_dtype("dynamic_update_slice", x, update);
  if (update.dims() == x.dims()) return update;
  Values operands{x, update};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return x.builder().emit("stablehlo.dynamic_update_slice", operands, x.type());
}

Value dynamic_slice_in_dim(Value x, int64_t axis, Value start, int64_t size) {
  const Values starts = one_start(x, axis, start);
  Dims sizes = x.dims();
  sizes[axis] = size;
  return dynamic_slice(x, starts, sizes);
}

Value dynamic_update_slice_in_dim(Value x, Value update, int64_t axis, Value start) {
  return dynamic_update_slice(x, update, one_start(x, axis, start));
}

Value concatenate(const Values& parts, int64_t axis) {
  require(!parts.empty(), "concatenate: expected at least one tensor");
  Type type = parts[0].type();
  check_axes("concatenate", {axis}, type.rank());
  int64_t total = 0;
  for (Value part : parts) {
    type.dims[axis] = part.size(axis);
    require(part.type() == type, "concatenate: ", part.type(), " does not match ", parts[0].type());
    total += part.size(axis);
  }
  if (parts.size() == 1) return parts[0];
  type.dims[axis] = total;
  return parts[0].builder().emit({.op = "stablehlo.concatenate",
                                  .operands = parts,
                                  .attributes = str("dimension = ", axis, " : i64"),
                                  .axes = {axis}},
                                 {type})[0];
}

Value pad(Value x, const Term& fill, const Dims& low, const Dims& high, Dims interior) {
  if (interior.empty()) interior.assign(x.rank(), 0);
  for (size_t count : {low.size(), high.size(), interior.size()}) check_rank("pad", x, count);
  const Value padding = scalar_like(x, fill);
  require(padding.rank() == 0, "pad: expected a scalar, but got ", padding.type());
  Dims dims = x.dims();
  bool changes = false;
  for (size_t i = 0; i < dims.size(); ++i) {
    require(interior[i] >= 0, "pad: negative interior padding");
    dims[i] += low[i] + high[i] + (std::max<int64_t>(dims[i] - 1, 0) * interior[i]);
    changes |= low[i] != 0 || dims[i] != x.dims()[i] || high[i] != 0;
  }
  if (!changes) return x;
  return x.builder().emit(
      {.op = "stablehlo.pad",
       .operands = {x, padding},
       .attributes = str("edge_padding_low = ", array(low), ", edge_padding_high = ", array(high),
                         ", interior_padding = ", array(interior)),
       .amounts = concat(concat(low, high), interior)},
      {{x.dtype(), dims}})[0];
}

Value pad_in_dim(Value x, const Term& fill, int64_t axis, int64_t low, int64_t high) {
  return pad(x, fill, one_axis(x, axis, low, 0), one_axis(x, axis, high, 0));
}

Value reverse(Value x, const Dims& axes) {
  check_axes("reverse", axes, x.rank());
  if (axes.empty()) return x;
  return x.builder().emit({.op = "stablehlo.reverse",
                           .operands = {x},
                           .attributes = "dimensions = " + array(axes),
                           .axes = axes},
                          {x.type()})[0];
}

}  // namespace torch_tpu::hlo
