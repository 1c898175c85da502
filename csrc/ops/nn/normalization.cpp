// Batch, layer and group normalisation, and their gradients.
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

// The statistics of `x` over `axes`.
struct Statistics {
  Value centre, inverse_deviation;
  Dims axes;

  Value normalize(Value x) const {
    return (x - unreduce(centre, x, axes)) * unreduce(inverse_deviation, x, axes);
  }

  Values backward(Value grad, Value x, const Maybe& weight, const Dims& shared) const;
};

// Whether `input` has only bfloat16's accuracy, on a target that can sum it while computing it.
bool coarse(const Op& op, Value input) {
  return op.target().has_matrix_unit &&
         (input.dtype() == DType::BF16 || annotated(input, kOnePassConvolution));
}

// Raw moments save a pass over memory, and lose about mean^2 / variance of float32's precision.
// That stays below the error that a coarse input already has.
std::pair<Value, Value> mean_and_variance(Value x, const Dims& axes, bool is_coarse) {
  if (is_coarse) {
    const Value centre = mean(x, axes);
    return {centre, maximum(mean(x * x, axes) - centre * centre, 0)};
  }
  const auto [centre, squares] = spread_over(x, axes);
  return {centre, squares / count(x, axes)};
}

Statistics statistics(Value x, const Dims& axes, double eps, bool is_coarse) {
  const auto [centre, variance] = mean_and_variance(x, axes, is_coarse);
  return {centre, rsqrt(variance + eps), axes};
}

// The dtype of the parameters, which may be float32 beside a 16-bit input.
DType parameter_dtype(Value x, const Dims& dims, std::initializer_list<Maybe> parameters) {
  accept_floats(x.dtype());
  std::optional<DType> dtype;
  for (const Maybe& parameter : parameters) {
    if (!parameter) continue;
    const DType first = dtype.value_or(parameter->dtype());
    dtype = first;
    require(parameter->type() == Type{first, dims} &&
                (first == x.dtype() || first == widened(x.dtype())),
            "a parameter of type ", parameter->type(), " does not fit the input ", x.type());
  }
  return dtype.value_or(x.dtype());
}

// y * weight + bias, with parameters that span every axis but `shared`.
Value affine(Value y, const Maybe& weight, const Maybe& bias, const Dims& shared) {
  if (weight) y = y * unreduce(widen(*weight), y, shared);
  return bias ? y + unreduce(widen(*bias), y, shared) : y;
}

// For the input, the weight and the bias.
Values Statistics::backward(Value grad, Value x, const Maybe& weight, const Dims& shared) const {
  const Value y = normalize(x);
  const Value for_y = affine(grad, weight, {}, shared);
  const Value centred =
      for_y - unreduce(mean(for_y, axes), x, axes) - y * unreduce(mean(for_y * y, axes), x, axes);
  return {centred * unreduce(inverse_deviation, x, axes), reduce_sum(grad * y, shared),
          reduce_sum(grad, shared)};
}

// Those of the three gradients that `wanted` asks for, as the input and its parameters are typed.
Values gradients(Values all, const Type& input, const Type& parameter, const Dims& wanted) {
  for (size_t i = 0; i < all.size(); ++i) {
    const Type& type = i == 0 ? input : parameter;
    all[i] = wanted[i] != 0 ? reshape(convert(all[i], type.dtype), type.dims) : Value{};
  }
  return all;
}

// A batch norm's factors are all for each channel, so they are multiplied before they meet the
// data.
Value gain(const Statistics& stats, const Maybe& weight) {
  return weight ? stats.inverse_deviation * widen(*weight) : stats.inverse_deviation;
}

// The running statistics are parameters 4 and 5 of each lowering that calls this with them.
Values batch_norm(Op& op, Value input, Maybe weight, Maybe bias, Maybe running_mean,
                  Maybe running_var, bool training, Operand momentum, double eps) {
  const DType dtype =
      parameter_dtype(input, {input.size(1)}, {weight, bias, running_mean, running_var});
  require(input.numel() > 0, "input tensor must have at least one element");
  const Value x = widen(input);
  const Dims axes = other_axes(x.rank(), {1});
  const auto output = [&](const Statistics& stats) {
    const Statistics weighted{stats.centre, gain(stats, weight), axes};
    return convert(affine(weighted.normalize(x), {}, bias, axes), input.dtype());
  };
  if (!training) {
    require(running_mean && running_var, "running statistics must be defined in evaluation mode");
    const Value nothing = full(op.builder(), {dtype, {0}}, 0);
    return {output({widen(running_mean.value_or(Value{})),
                    rsqrt(widen(running_var.value_or(Value{})) + eps), axes}),
            nothing, nothing};
  }
  const auto [centre, variance] = mean_and_variance(x, axes, coarse(op, input));
  const Value rate = momentum.to(x.dtype());
  const auto n = static_cast<double>(count(x, axes));
  if (running_mean) op.update(4, rate * centre + (1 - rate) * widen(*running_mean));
  if (running_var)
    op.update(5, rate * (variance * (n / (n - 1))) + (1 - rate) * widen(*running_var));
  const Statistics stats{centre, rsqrt(variance + eps), axes};
  return {output(stats), convert(centre, dtype), convert(stats.inverse_deviation, dtype)};
}
LOWER("native_batch_norm _native_batch_norm_legit", batch_norm, Strides::Channels);

LOWER(
    "_native_batch_norm_legit.no_stats",
    [](Op& op, Value x, Maybe weight, Maybe bias, bool training, Operand momentum, double eps) {
      return batch_norm(op, x, weight, bias, {}, {}, training, momentum, eps);
    },
    Strides::Channels);

LOWER(
    "_batch_norm_with_update",
    [](Op& op, Value x, Maybe weight, Maybe bias, Value mean, Value variance, Operand momentum,
       double eps) {
      Values results = batch_norm(op, x, weight, bias, mean, variance, true, momentum, eps);
      results.push_back(full(op.builder(), {DType::U8, {0}}, 0));
      return results;
    },
    Strides::Channels);

// Statistics that were saved in 16 bits get their other digits back. XLA merges that work with the
// forward pass's.
Statistics restored(const Op& op, Value input, Value centre, Value inverse, const Dims& axes,
                    double eps) {
  if (centre.dtype() == widened(centre.dtype())) return {centre, widen(inverse), axes};
  const Statistics exact = statistics(widen(input), axes, eps, coarse(op, input));
  const auto refined = [](Value saved, Value whole) {
    return select(eq(saved, convert(whole, saved.dtype())), whole, widen(saved));
  };
  return {refined(centre, exact.centre), refined(inverse, exact.inverse_deviation), axes};
}

Values batch_norm_backward(Op& op, Value grad_output, Value input, Maybe weight, Maybe running_mean,
                           Maybe running_var, Maybe saved_mean, Maybe saved_inverse, bool training,
                           double eps, const Dims& wanted) {
  const Dims channels{input.size(1)};
  const DType dtype = parameter_dtype(input, channels, {weight, running_mean, running_var});
  const Value x = widen(input);
  const Value grad = widen(grad_output);
  const Dims axes = other_axes(x.rank(), {1});
  const Statistics stats =
      training ? restored(op, input, saved_mean.value_or(Value{}), saved_inverse.value_or(Value{}),
                          axes, eps)
               : Statistics{widen(running_mean.value_or(Value{})),
                            rsqrt(widen(running_var.value_or(Value{})) + eps), axes};
  const Value offset = x - unreduce(stats.centre, x, axes);
  const Value for_bias = reduce_sum(grad, axes);
  const Value for_weight = reduce_sum(grad * offset, axes) * stats.inverse_deviation;
  Value for_input = grad;
  if (training) {
    const int64_t n = count(x, axes);
    for_input = grad - unreduce(for_bias / n, x, axes) -
                offset * unreduce(for_weight * stats.inverse_deviation / n, x, axes);
  }
  return gradients({for_input * unreduce(gain(stats, weight), x, axes), for_weight, for_bias},
                   input.type(), {dtype, channels}, wanted);
}
LOWER("native_batch_norm_backward batch_norm_backward", batch_norm_backward, Strides::Channels);

Dims trailing_axes(Value x, const Dims& shape) {
  const Dims axes = range(x.rank() - std::ssize(shape), x.rank());
  require(!shape.empty() && take(x.dims(), axes) == shape, "the input does not end in ", shape);
  return axes;
}

Values layer_norm(Op& op, Value input, const Dims& shape, Maybe weight, Maybe bias, double eps) {
  const DType dtype = parameter_dtype(input, shape, {weight, bias});
  accept_only(product(shape) > 0, "nothing to normalise");
  const Value x = widen(input);
  const Statistics stats = statistics(x, trailing_axes(x, shape), eps, coarse(op, input));
  const Dims kept = kept_dims(x.dims(), stats.axes);
  const Value y = affine(stats.normalize(x), weight, bias, other_axes(x.rank(), stats.axes));
  return {convert(y, input.dtype()), reshape(convert(stats.centre, dtype), kept),
          reshape(convert(stats.inverse_deviation, dtype), kept)};
}
LOWER("native_layer_norm", layer_norm);

Values layer_norm_backward(Value grad_output, Value input, const Dims& shape, Value centre,
                           Value inverse_deviation, Maybe weight, const std::optional<Type>& bias,
                           const Dims& wanted) {
  const DType dtype = bias ? bias->dtype : parameter_dtype(input, shape, {weight});
  const Value x = widen(input);
  const Value grad = widen(grad_output);
  const Statistics stats{widen(centre), widen(inverse_deviation), trailing_axes(x, shape)};
  const Dims shared = other_axes(x.rank(), stats.axes);
  return gradients(stats.backward(grad, x, weight, shared), input.type(), {dtype, shape}, wanted);
}
LOWER("native_layer_norm_backward", layer_norm_backward);

LOWER("_weight_norm_interface", [](Value direction, Value gain, int64_t dim) {
  const Value v = widen(real_float(direction));
  const Dims axes = other_axes(v.rank(), {wrap_dim(dim, v.rank())});
  const Value norm = sqrt(reduce_sum(v * v, axes));
  return Values{convert(v * unreduce(flatten(widen(gain)) / norm, v, axes), direction.dtype()),
                reshape(norm, gain.dims())};
});

LOWER("_weight_norm_interface_backward", [](Value grad, Value direction, Value gain, Value norms,
                                            int64_t dim) {
  const Value v = widen(direction);
  const Dims axes = other_axes(v.rank(), {wrap_dim(dim, v.rank())});
  const Value norm = flatten(widen(norms));
  const Value for_gain = reduce_sum(widen(grad) * v, axes) / norm;
  const Value across = widen(grad) - v * unreduce(for_gain / norm, v, axes);
  return Values{convert(across * unreduce(flatten(widen(gain)) / norm, v, axes), direction.dtype()),
                reshape(convert(for_gain, gain.dtype()), gain.dims())};
});

// [batch, group, channel in the group, position]
Value grouped(Value x, int64_t batch, int64_t channels, int64_t positions, int64_t groups) {
  require(groups > 0 && channels % groups == 0, "the channels do not divide into the groups");
  accept_only(channels * positions > 0, "nothing to normalise");
  return reshape(widen(x), {batch, groups, channels / groups, positions});
}

Values group_norm(Op& op, Value input, Maybe weight, Maybe bias, int64_t batch, int64_t channels,
                  int64_t positions, int64_t groups, double eps) {
  const DType dtype = parameter_dtype(input, {channels}, {weight, bias});
  const Value x = grouped(input, batch, channels, positions, groups);
  const Statistics stats = statistics(x, {2, 3}, eps, coarse(op, input));
  const Value y = affine(stats.normalize(x), weight, bias, {0, 3});
  return {reshape(convert(y, input.dtype()), input.dims()), convert(stats.centre, dtype),
          convert(stats.inverse_deviation, dtype)};
}
LOWER("native_group_norm", group_norm, Strides::Channels);

Values group_norm_backward(Value grad_output, Value input, Value centre, Value inverse_deviation,
                           Maybe weight, int64_t batch, int64_t channels, int64_t positions,
                           int64_t groups, const Dims& wanted) {
  const Value x = grouped(input, batch, channels, positions, groups);
  const Value grad = grouped(grad_output, batch, channels, positions, groups);
  const Statistics stats{widen(centre), widen(inverse_deviation), {2, 3}};
  return gradients(stats.backward(grad, x, weight, {0, 3}), input.type(),
                   {centre.dtype(), {channels}}, wanted);
}
LOWER("native_group_norm_backward", group_norm_backward, Strides::Channels);

}  // namespace
}  // namespace torch_tpu::ops
