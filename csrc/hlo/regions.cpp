// The ops that carry a computation: reductions, windows, sort, gather and scatter, and loops.
#include <algorithm>

#include "hlo/attributes.h"
#include "hlo/ops.h"

namespace torch_tpu::hlo {
namespace {

std::vector<Type> with_dims(const Values& values, const Dims& dims) {
  std::vector<Type> types;
  for (Value value : values) types.push_back({value.dtype(), dims});
  return types;
}

void check_same_dims(std::string_view op, const Values& inputs) {
  require(!inputs.empty(), op, ": expected at least one tensor");
  for (Value input : inputs) {
    require(input.dims() == inputs[0].dims(), op, ": shapes ", inputs[0].dims(), " and ",
            input.dims(), " differ");
  }
}

Region checked_region(std::string_view op, Builder& builder, const std::vector<Type>& arguments,
                      const std::vector<Type>& results,
                      const std::function<Values(const Values&)>& body) {
  Region region = builder.region(arguments, body);
  require(types_of(region.results) == results, op, ": its computation returns the wrong types");
  return region;
}

Region reducer_region(std::string_view op, const Values& inputs, const Reducer& body) {
  const std::vector<Type> scalars = with_dims(inputs, {});
  std::vector<Type> arguments = scalars;
  arguments.insert(arguments.end(), scalars.begin(), scalars.end());
  return checked_region(op, inputs[0].builder(), arguments, scalars, [&](const Values& all) {
    const auto middle = all.begin() + std::ssize(inputs);
    return body({all.begin(), middle}, {middle, all.end()});
  });
}

Region comparator_region(std::string_view op, const Values& inputs,
                         const std::function<Value(const Values&, const Values&)>& compare) {
  std::vector<Type> arguments;
  for (Value input : inputs) arguments.insert(arguments.end(), 2, {input.dtype(), {}});
  return checked_region(op, inputs[0].builder(), arguments, {{DType::Bool, {}}},
                        [&](const Values& all) {
                          Values left;
                          Values right;
                          for (size_t i = 0; i < all.size(); ++i) {
                            (i % 2 == 0 ? left : right).push_back(all[i]);
                          }
                          return Values{compare(left, right)};
                        });
}

Reducer as_reducer(const Combiner& body) {
  return [&body](const Values& a, const Values& b) { return Values{body(a[0], b[0])}; };
}

Values emit_reduction(Instruction reduction, const Values& inputs, const Values& inits,
                      const Reducer& body, const Dims& dims) {
  const std::string_view op = reduction.op;
  check_same_dims(op, inputs);
  require(types_of(inits) == with_dims(inputs, {}), op, ": initial values do not match inputs");
  reduction.operands = inputs;
  reduction.operands.insert(reduction.operands.end(), inits.begin(), inits.end());
  reduction.regions = {reducer_region(op, inputs, body)};
  return inputs[0].builder().emit(std::move(reduction), with_dims(inputs, dims));
}

std::string window_attributes(const Window& window) {
  return str("window_dimensions = ", array(window.sizes),
             ", window_strides = ", array(window.strides), ", ", window.padding_attribute());
}

std::vector<Dims> lists_of(const Addressing& addressing) {
  return {addressing.indexed, addressing.window, addressing.batching, addressing.index_batching};
}

// The shape that `addressing` picks out of `operand`.
Dims addressed_dims(std::string_view op, Value operand, Value indices,
                    const Addressing& addressing) {
  require(is_integer(indices.dtype()) && indices.size(-1) == std::ssize(addressing.indexed), op,
          ": bad indices ", indices.type());
  const Dims picked = concat(addressing.indexed, addressing.batching);
  check_axes(op, picked, operand.rank());
  check_axes(op, addressing.index_batching, indices.rank() - 1);
  require(
      take(operand.dims(), addressing.batching) == take(indices.dims(), addressing.index_batching),
      op, ": the batch axes of ", operand.dims(), " and ", indices.dims(), " differ");
  const Dims whole = take(operand.dims(), other_axes(operand.rank(), picked));
  const int64_t rank = std::ssize(whole) + indices.rank() - 1;
  check_axes(op, addressing.window, rank);
  require(whole.size() == addressing.window.size() && std::ranges::is_sorted(addressing.window) &&
              std::ranges::is_sorted(addressing.indexed) &&
              std::ranges::is_sorted(addressing.batching),
          op, ": bad window axes ", addressing.window);
  Dims dims;
  size_t next_whole = 0;
  size_t next_index = 0;
  for (int64_t axis = 0; axis < rank; ++axis) {
    dims.push_back(contains(addressing.window, axis) ? whole[next_whole++]
                                                     : indices.dims()[next_index++]);
  }
  require<Error::Kind::Index>(product(dims) == 0 || operand.numel() > 0,
                              "index is out of bounds for a dimension of size 0");
  return dims;
}

}  // namespace

Values reduce(const Values& inputs, const Values& inits, const Dims& axes, const Reducer& body) {
  const Value first = inputs.at(0);
  check_axes("reduce", axes, first.rank());
  if (axes.empty()) return inputs;
  return emit_reduction(
      {.op = "stablehlo.reduce", .attributes = "dimensions = " + array(axes), .axes = axes}, inputs,
      inits, body, take(first.dims(), other_axes(first.rank(), axes)));
}

Value reduce(Value x, const Term& init, const Dims& axes, const Combiner& body) {
  return reduce(Values{x}, {scalar_like(x, init)}, axes, as_reducer(body))[0];
}

Value reduce_sum(Value x, const Dims& axes) {
  return reduce(x, 0, axes, [](Value a, Value b) { return a + b; });
}

Value reduce_max(Value x, const Dims& axes) { return reduce(x, lowest(x.dtype()), axes, maximum); }
Value reduce_min(Value x, const Dims& axes) { return reduce(x, highest(x.dtype()), axes, minimum); }

Window Window::completed(size_t rank) const {
  Window window = *this;
  for (Dims* edge : {&window.low, &window.high}) {
    if (edge->empty()) edge->assign(rank, 0);
    require(edge->size() == rank, "window: expected ", rank, " paddings, but got ", *edge);
  }
  for (Dims* member : {&window.sizes, &window.strides, &window.base_dilations, &window.dilations}) {
    if (member->empty()) member->assign(rank, 1);
    require(member->size() == rank && std::ranges::all_of(*member, [](auto n) { return n > 0; }),
            "window: expected ", rank, " positive sizes, strides or dilations, but got ", *member);
  }
  return window;
}

Dims Window::count(const Dims& dims) const {
  Dims counts;
  for (size_t i = 0; i < dims.size(); ++i) {
    const int64_t dilated = dims[i] == 0 ? 0 : ((dims[i] - 1) * base_dilations[i]) + 1;
    const int64_t room = dilated + low[i] + high[i] - ((sizes[i] - 1) * dilations[i] + 1);
    counts.push_back(room < 0 ? 0 : (room / strides[i]) + 1);
  }
  return counts;
}

std::string Window::padding_attribute() const {
  std::string rows;
  for (size_t i = 0; i < low.size(); ++i) rows += str(i == 0 ? "" : ", ", Dims{low[i], high[i]});
  return str("padding = dense<[", rows, "]> : tensor<", low.size(), "x2xi64>");
}

Values reduce_window(const Values& inputs, const Values& inits, const Window& window,
                     const Reducer& body) {
  const Dims& dims = inputs.at(0).dims();
  require(!dims.empty(), "reduce_window: expected at least one axis");
  const Window full = window.completed(dims.size());
  return emit_reduction(
      {.op = "stablehlo.reduce_window",
       .attributes = str(window_attributes(full), ", base_dilations = ", array(full.base_dilations),
                         ", window_dilations = ", array(full.dilations)),
       .lists = {full.strides, full.base_dilations, full.dilations},
       .amounts = concat(concat(full.low, full.high), full.sizes)},
      inputs, inits, body, full.count(dims));
}

Value reduce_window(Value x, const Term& init, const Window& window, const Combiner& body) {
  return reduce_window(Values{x}, {scalar_like(x, init)}, window, as_reducer(body))[0];
}

Value select_and_scatter(Value x, Value source, const Window& window, const Combiner& keeps_first) {
  constexpr std::string_view kOp = "stablehlo.select_and_scatter";
  const Window full = window.completed(x.dims().size());
  require(product(full.dilations) == 1 && product(full.base_dilations) == 1, kOp, ": no dilation");
  require(source.type() == Type{x.dtype(), full.count(x.dims())}, kOp, ": ", source.type(),
          " does not match the windows of ", x.type());
  const auto choose = [&](const Values& a, const Values& b) { return keeps_first(a[0], b[0]); };
  const auto add = [](const Values& a, const Values& b) { return Values{a[0] + b[0]}; };
  return x.builder().emit(
      {.op = kOp,
       .operands = {x, source, scalar_like(x, 0)},
       .attributes = window_attributes(full),
       .regions = {comparator_region(kOp, {x}, choose), reducer_region(kOp, {x}, add)},
       .lists = {full.sizes, full.strides, full.low, full.high}},
      {x.type()})[0];
}

Values sort(const Values& inputs, int64_t axis,
            const std::function<Value(const Values&, const Values&)>& less) {
  check_same_dims("sort", inputs);
  check_axes("sort", {axis}, inputs[0].rank());
  Values operands = inputs;
  operands[0] =
      hidden_if_constant(operands[0]);  // XLA's evaluator takes seconds for a few thousand
  return inputs[0].builder().emit(
      {.op = "stablehlo.sort",
       .operands = std::move(operands),
       .attributes = str("dimension = ", axis, " : i64, is_stable = true"),
       .regions = {comparator_region("sort", inputs, less)},
       .axes = {axis}},
      types_of(inputs));
}

Values top_k(Value x, int64_t k) {
  require(k > 0 && k <= x.size(-1) && !is_complex(x.dtype()), "top_k: cannot take ", k, " of ",
          x.type());
  Dims dims = x.dims();
  dims.back() = k;
  return x.builder().emit(
      {.op = "chlo.top_k", .operands = {x}, .attributes = str("k = ", k, " : i64"), .amounts = {k}},
      {{x.dtype(), dims}, {DType::I32, dims}});
}

Values while_loop(const Values& inits, const std::function<Value(const Values&)>& condition,
                  const std::function<Values(const Values&)>& body) {
  Builder& builder = inits.at(0).builder();
  const std::vector<Type> types = types_of(inits);
  const auto test = [&](const Values& state) { return Values{condition(state)}; };
  return builder.emit(
      {.op = "stablehlo.while",
       .operands = inits,
       .regions = {checked_region("while", builder, types, {{DType::Bool, {}}}, test),
                   checked_region("while", builder, types, types, body)}},
      types);
}

Values conditional(Value flag, const std::function<Values()>& if_true,
                   const std::function<Values()>& if_false) {
  require(flag.type() == Type{DType::Bool, {}}, "if: expected one Bool, but got ", flag.type());
  Builder& builder = flag.builder();
  Region first = builder.region({}, [&](const Values&) { return if_true(); });
  const std::vector<Type> types = types_of(first.results);
  Region second =
      checked_region("if", builder, {}, types, [&](const Values&) { return if_false(); });
  return builder.emit(
      {.op = "stablehlo.if", .operands = {flag}, .regions = {std::move(first), std::move(second)}},
      types);
}

Values optimization_barrier(const Values& values) {
  return values.at(0).builder().emit({.op = "stablehlo.optimization_barrier", .operands = values},
                                     types_of(values));
}

Value gather(Value operand, Value indices, const Addressing& addressing) {
  const Type type{operand.dtype(), addressed_dims("gather", operand, indices, addressing)};
  if (type.numel() == 0) return full(operand.builder(), type, 0);
  Dims sizes = operand.dims();
  for (int64_t axis : concat(addressing.indexed, addressing.batching)) sizes[axis] = 1;
  return operand.builder().emit(
      {.op = "stablehlo.gather",
       .operands = {operand, indices},
       .attributes =
           str("dimension_numbers = #stablehlo.gather<offset_dims = ", addressing.window,
               ", collapsed_slice_dims = ", addressing.indexed, ", operand_batching_dims = ",
               addressing.batching, ", start_indices_batching_dims = ", addressing.index_batching,
               ", start_index_map = ", addressing.indexed,
               ", index_vector_dim = ", indices.rank() - 1, ">, slice_sizes = ", array(sizes)),
       .lists = lists_of(addressing),
       .amounts = sizes},
      {type})[0];
}

Value scatter(Value operand, Value indices, Value updates, const Addressing& addressing,
              const Combiner& combine) {
  const Type expected{operand.dtype(), addressed_dims("scatter", operand, indices, addressing)};
  require(updates.type() == expected, "scatter: expected ", expected, " but got ", updates.type());
  if (updates.numel() == 0) return operand;
  return operand.builder().emit(
      {.op = "stablehlo.scatter",
       .operands = {operand, indices, updates},
       .attributes = str("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = ",
                         addressing.window, ", inserted_window_dims = ", addressing.indexed,
                         ", input_batching_dims = ", addressing.batching,
                         ", scatter_indices_batching_dims = ", addressing.index_batching,
                         ", scatter_dims_to_operand_dims = ", addressing.indexed,
                         ", index_vector_dim = ", indices.rank() - 1, '>'),
       .regions = {reducer_region("scatter", {operand}, as_reducer(combine))},
       .lists = lists_of(addressing)},
      {operand.type()})[0];
}

}  // namespace torch_tpu::hlo
