#include "hlo/attributes.h"
#include "hlo/ops.h"

namespace torch_tpu::hlo {
namespace {

std::string precision_attribute(Precision precision) {
  std::string_view name = "DEFAULT";
  if (precision == Precision::High) name = "HIGH";
  if (precision == Precision::Highest) name = "HIGHEST";
  return str("precision_config = [#stablehlo<precision ", name, ">, #stablehlo<precision ", name,
             ">]");
}

// "[b, 0, 1, f]"
std::string layout_text(const Dims& positions, char first, char second) {
  std::string text;
  for (int64_t role : inverse(positions)) {
    text += text.empty() ? "[" : ", ";
    text += role < 2 ? str(role == 0 ? first : second) : str(role - 2);
  }
  return text + ']';
}

}  // namespace

Dims dot_dims(Value lhs, Value rhs, const DotAxes& axes) {
  check_same_dtype("dot_general", lhs, rhs);
  const Dims lhs_used = concat(axes.lhs_batching, axes.lhs_contracting);
  const Dims rhs_used = concat(axes.rhs_batching, axes.rhs_contracting);
  check_axes("dot_general", lhs_used, lhs.rank());
  check_axes("dot_general", rhs_used, rhs.rank());
  require(axes.lhs_batching.size() == axes.rhs_batching.size() &&
              take(lhs.dims(), lhs_used) == take(rhs.dims(), rhs_used),
          "shapes ", lhs.dims(), " and ", rhs.dims(), " cannot be multiplied");
  return concat(take(lhs.dims(), concat(axes.lhs_batching, other_axes(lhs.rank(), lhs_used))),
                take(rhs.dims(), other_axes(rhs.rank(), rhs_used)));
}

Value dot_general(Value lhs, Value rhs, const DotAxes& axes, Precision precision, DType result) {
  const Type type{result, dot_dims(lhs, rhs, axes)};
  if (lhs.numel() == 0 || rhs.numel() == 0) return full(lhs.builder(), type, 0);
  return lhs.builder().emit(
      {.op = "stablehlo.dot_general",
       .operands = {lhs, rhs},
       .attributes = str("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = ",
                         axes.lhs_batching, ", rhs_batching_dimensions = ", axes.rhs_batching,
                         ", lhs_contracting_dimensions = ", axes.lhs_contracting,
                         ", rhs_contracting_dimensions = ", axes.rhs_contracting, ">, ",
                         precision_attribute(precision)),
       .lists = {axes.lhs_contracting, axes.rhs_contracting, axes.lhs_batching, axes.rhs_batching}},
      {type})[0];
}

Value convolution(Value input, Value kernel, const ConvolutionLayout& layout, Window window,
                  int64_t feature_groups, int64_t batch_groups, Precision precision, DType result) {
  check_same_dtype("convolution", input, kernel);
  const int64_t rank = input.rank();
  require(rank > 2 && kernel.rank() == rank, "convolution: bad ranks of ", input.dims(), " and ",
          kernel.dims());
  for (const Dims* positions : {&layout.input, &layout.kernel, &layout.output}) {
    require(std::ssize(*positions) == rank, "convolution: bad layout ", *positions);
    check_axes("convolution", *positions, rank);
  }
  const Dims in = take(input.dims(), layout.input);
  const Dims weights = take(kernel.dims(), layout.kernel);
  require(feature_groups > 0 && batch_groups > 0 && (feature_groups == 1 || batch_groups == 1) &&
              in[0] % batch_groups == 0 && in[1] == weights[1] * feature_groups &&
              weights[0] % (feature_groups * batch_groups) == 0,
          "convolution: input ", in, " does not match kernel ", weights, " and its groups");
  window.sizes = take(weights, range(2, rank));
  window = window.completed(rank - 2);
  const Dims out =
      concat({in[0] / batch_groups, weights[0]}, window.count(take(in, range(2, rank))));
  const Type type{result, take(out, inverse(layout.output))};
  if (input.numel() == 0 || type.numel() == 0) return full(input.builder(), type, 0);
  // XLA's evaluator gives wrong values for a convolution of two constants in some layouts.
  if (is_constant_tensor(input)) kernel = hidden_if_constant(kernel);
  return input.builder().emit(
      {.op = "stablehlo.convolution",
       .operands = {input, kernel},
       .attributes = str(
           "dimension_numbers = #stablehlo.conv<", layout_text(layout.input, 'b', 'f'), 'x',
           layout_text(layout.kernel, 'o', 'i'), "->", layout_text(layout.output, 'b', 'f'),
           ">, window_strides = ", array(window.strides), ", ", window.padding_attribute(),
           ", lhs_dilation = ", array(window.base_dilations),
           ", rhs_dilation = ", array(window.dilations), ", feature_group_count = ", feature_groups,
           " : i64, batch_group_count = ", batch_groups, " : i64, ",
           precision_attribute(precision)),
       .lists = {window.strides,
                 window.base_dilations,
                 window.dilations,
                 layout.input,
                 layout.kernel,
                 layout.output,
                 {feature_groups, batch_groups, static_cast<int64_t>(precision)}},
       .amounts = concat(window.low, window.high)},
      {type})[0];
}

}  // namespace torch_tpu::hlo
