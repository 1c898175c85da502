// PyTorch's conventions, which lowerings of several families share.
#pragma once

#include <limits>

#include "ops/lowering.h"

namespace torch_tpu::ops {

/// float32 for narrower floats, which PyTorch never computes or accumulates in.
DType widened(DType dtype);
inline Value widen(Value x) { return convert(x, widened(x.dtype())); }

/// A possibly negative dimension. As in PyTorch, a tensor with no axes has dimension 0.
int64_t wrap_dim(int64_t dim, int64_t rank);
/// Sorted axes. No dimensions at all means every one.
Dims wrap_dims(const std::optional<Dims>& dims, int64_t rank);
inline Value at_least_1d(Value x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

/// `values` repeated to `count` entries if it has one, as for a stride or a kernel's size.
Dims expand_param(const Dims& values, size_t count);

/// `reduced`, which lacks `axes` of `x`, broadcast back to the shape of `x`.
Value unreduce(Value reduced, Value x, const Dims& axes);
/// `dims` with 1 at each of `axes`.
Dims kept_dims(Dims dims, const Dims& axes);
/// The rank-1 `vector` laid along `axis` of `x`.
Value along(Value vector, Value x, int64_t axis);
/// The number of elements that a reduction over `axes` takes.
int64_t count(Value x, const Dims& axes);
Value mean(Value x, const Dims& axes);
/// The mean over `axes`, and the sum of squared distances from it. Their error does not grow with
/// the mean, in whatever order the target sums.
struct Spread {
  Value centre, squares;
};
Spread spread_over(Value x, const Dims& axes);
Value any(Value mask, const Dims& axes);

inline Value plus(Value a, Value b) { return a + b; }
inline Value times(Value a, Value b) { return a * b; }
inline Value replace(Value /*old*/, Value update) { return update; }
inline Value flatten(Value x) { return reshape(x, {x.numel()}); }
/// `x` with its axis `from` at `to`, and the others in their order.
Value move_axis(Value x, int64_t from, int64_t to);
inline Value trunc(Value x) { return select(x < 0, ceil(x), floor(x)); }
Value sign_bit(Value x);
Value log_add_exp(Value a, Value b);
Value erf(Value x);

/// Runs `step(i, state)` for each 32-bit i below `trips`, and gives the last state.
Values for_loop(const Term& trips, Values state,
                const std::function<Values(Value, const Values&)>& step);
/// The running combination along `dim`.
Value scan(Value x, int64_t dim, const Term& init, const Combiner& combine);
/// For each of `length` places along the last axis, which of the segments that begin at `starts`
/// holds it.
Value segment_ids(Value starts, int64_t length);

/// Whole slices along `axis`, whose place the axes of the index take.
Addressing slices_along(int64_t axis, int64_t rank, int64_t index_rank);
/// Single elements along `axis`, for an index that has the operand's other axes.
Addressing elements_along(int64_t axis, int64_t rank);

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// The annotation of x - a - b, where a and b lack `axes`: a log-softmax. It holds x, a and b.
inline std::string shifted_along(const Dims& axes) { return str("shifted along ", axes); }
/// The annotation that holds a value's sum over `axes`.
inline std::string sum_along(const Dims& axes) { return str("sum along ", axes); }

/// Annotates a float32 product that the target computes from operands rounded to bfloat16.
inline constexpr const char* kOnePassMatmul = "one-pass matmul";
inline constexpr const char* kOnePassConvolution = "one-pass convolution";
inline bool in_one_pass(const Op& op, DType dtype, Precision precision) {
  return op.target().has_matrix_unit && dtype == DType::F32 && precision == Precision::Default;
}
/// The annotation that holds a value as it is kept in memory for such products: rounded.
inline constexpr const char* kRounded = "rounded";

/// The first fact of an annotation, which has its value's shape, seen through reshapes and
/// transposes. Absent if there is none.
Value annotated(Value x, std::string_view topic);
/// `x`, or else its cheaper form for a use that rounding to bfloat16 does not change.
Value rounded_if_cheaper(Value x);

/// A reducer of (value, position) pairs. It prefers NaN, and then the earliest of equal values.
Reducer extreme_with_position(bool largest);

/// `index` as 32-bit coordinates into an axis of `size`. One out of range is reported by the next
/// host read.
Value checked_index(Op& op, Value index, int64_t size, bool allow_negative = false);
/// `index` with a last axis of one coordinate, as gather and scatter take it.
Value as_coordinates(Value index);

/// The precision that a product of `dtype` gets when the user asks for `float32` for float32.
Precision precision_for(DType dtype, Precision float32);

/// Gives up on these arguments. The CPU then serves them, or raises PyTorch's own error.
template <typename... Parts>
void accept_only(bool holds, const Parts&... reason) {
  require<Error::Kind::NotImplemented>(holds, reason...);
}

inline void accept_floats(DType dtype) {
  accept_only(is_float(dtype), "not implemented for ", dtype);
}

inline Value real_float(Value x) {
  accept_floats(x.dtype());
  return x;
}

}  // namespace torch_tpu::ops
