// StableHLO's ops, under the specification's names. Each checks its operands and throws Error,
// because a malformed program can abort the process inside XLA.
#pragma once

#include <concepts>
#include <functional>
#include <optional>

#include "hlo/builder.h"

namespace torch_tpu::hlo {

// ---- Constants

/// A Value, or a literal that takes the type of the Value beside it.
struct Term {
  // NOLINTBEGIN(*-explicit-*): lets a formula mix values and literals
  Term(Value v) : value(v) {}
  Term(double v) : real(v) {}
  Term(std::integral auto v) : real(static_cast<double>(v)), integer(static_cast<int64_t>(v)) {}
  // NOLINTEND(*-explicit-*)

  Value value;
  double real = 0;
  std::optional<int64_t> integer;
};

Value constant(Builder& builder, DType dtype, const Term& literal);
Value full(Builder& builder, const Type& type, const Term& literal);
/// A rank-0 constant of `x`'s dtype.
Value scalar_like(Value x, const Term& literal);
Value full_like(Value x, const Term& literal);
/// A vector that was worked out on the host.
Value table(Builder& builder, DType dtype, std::span<const double> entries);
/// An array given by its row-major bytes, with two hexadecimal digits for each.
Value dense(Builder& builder, const Type& type, std::string_view digits);
Value iota(Builder& builder, const Type& type, int64_t axis);
/// Each element's position along `axis`, as 32-bit integers where they suffice.
Value iota_like(Value x, int64_t axis);
DType index_type(int64_t size);

/// The identities of maximum and minimum: infinite for floats.
Term lowest(DType dtype);
Term highest(DType dtype);

// ---- Elementwise. Operands have one dtype, and broadcast by NumPy's rule.

Value convert(Value x, DType dtype);
/// To a narrower type it adds a last axis, and to a wider one it consumes the last axis.
Value bitcast_convert(Value x, DType dtype);
Value select(Value condition, const Term& on_true, const Term& on_false);
Value clamp(const Term& low, Value x, const Term& high);
Value complex(Value re, Value im);
Value real(Value x);
Value imag(Value x);
Value conj(Value x);

Value operator+(const Term& a, const Term& b);
Value operator-(const Term& a, const Term& b);
Value operator*(const Term& a, const Term& b);
Value operator/(const Term& a, const Term& b);
Value operator&(const Term& a, const Term& b);
Value operator|(const Term& a, const Term& b);
Value operator^(const Term& a, const Term& b);
Value operator<(const Term& a, const Term& b);
Value operator<=(const Term& a, const Term& b);
Value operator>(const Term& a, const Term& b);
Value operator>=(const Term& a, const Term& b);
Value eq(const Term& a, const Term& b);
Value ne(const Term& a, const Term& b);
Value maximum(const Term& a, const Term& b);
Value minimum(const Term& a, const Term& b);
Value remainder(const Term& a, const Term& b);
Value power(const Term& a, const Term& b);
Value atan2(const Term& a, const Term& b);
Value shift_left(const Term& a, const Term& b);
Value shift_right_logical(const Term& a, const Term& b);
Value shift_right_arithmetic(const Term& a, const Term& b);

Value operator-(Value x);
Value operator~(Value x);
Value abs(Value x);
Value sign(Value x);
Value floor(Value x);
Value ceil(Value x);
Value round_nearest_even(Value x);
Value sqrt(Value x);
Value rsqrt(Value x);
Value exp(Value x);
Value expm1(Value x);
Value log(Value x);
Value log1p(Value x);
Value logistic(Value x);
Value sin(Value x);
Value cos(Value x);
Value tan(Value x);
Value tanh(Value x);
Value is_nan(Value x);

/// An elementwise op of CHLO, such as "chlo.erf". XLA expands it.
Value chlo(std::string_view op, const Values& operands);

// ---- Shapes

Value reshape(Value x, Dims dims);
Value transpose(Value x, Dims permutation);
Value broadcast_in_dim(Value x, Dims dims, Dims axes);
Value broadcast_to(Value x, const Dims& dims);
Value slice(Value x, const Dims& starts, const Dims& limits, Dims strides = {});
Value slice_in_dim(Value x, int64_t axis, int64_t start, int64_t limit, int64_t stride = 1);
Value dynamic_slice(Value x, const Values& starts, const Dims& sizes);
Value dynamic_update_slice(Value x, Value update, const Values& starts);
Value dynamic_slice_in_dim(Value x, int64_t axis, Value start, int64_t size);
Value dynamic_update_slice_in_dim(Value x, Value update, int64_t axis, Value start);
Value concatenate(const Values& parts, int64_t axis);
/// Negative edge padding crops.
Value pad(Value x, const Term& fill, const Dims& low, const Dims& high, Dims interior = {});
Value pad_in_dim(Value x, const Term& fill, int64_t axis, int64_t low, int64_t high);
Value reverse(Value x, const Dims& axes);

// ---- Reductions and control flow

using Combiner = std::function<Value(Value, Value)>;
using Reducer = std::function<Values(const Values&, const Values&)>;

Values reduce(const Values& inputs, const Values& inits, const Dims& axes, const Reducer& body);
Value reduce(Value x, const Term& init, const Dims& axes, const Combiner& body);
Value reduce_sum(Value x, const Dims& axes);
Value reduce_max(Value x, const Dims& axes);
Value reduce_min(Value x, const Dims& axes);

/// Empty members take their neutral value.
struct Window {
  Dims sizes, strides, low, high, base_dilations, dilations;

  /// Fills the empty members for `rank` axes, and checks the others.
  Window completed(size_t rank) const;
  /// How many windows fit along each axis of `dims`.
  Dims count(const Dims& dims) const;
  std::string padding_attribute() const;
};

Values reduce_window(const Values& inputs, const Values& inits, const Window& window,
                     const Reducer& body);
Value reduce_window(Value x, const Term& init, const Window& window, const Combiner& body);
/// Adds each of `source` at the element of its window that `keeps_first` prefers.
Value select_and_scatter(Value x, Value source, const Window& window, const Combiner& keeps_first);

/// A stable sort of all `inputs` by `less`, which sees an element of each on either side.
Values sort(const Values& inputs, int64_t axis,
            const std::function<Value(const Values&, const Values&)>& less);
/// The `k` largest along the last axis, and their 32-bit positions.
Values top_k(Value x, int64_t k);

Values while_loop(const Values& inits, const std::function<Value(const Values&)>& condition,
                  const std::function<Values(const Values&)>& body);
Values conditional(Value flag, const std::function<Values()>& if_true,
                   const std::function<Values()>& if_false);
Values optimization_barrier(const Values& values);

// ---- Contractions

/// How many bfloat16 passes a TPU spends on a float32 product: one, three or six.
enum class Precision : uint8_t { Default, High, Highest };

struct DotAxes {
  Dims lhs_contracting, rhs_contracting, lhs_batching, rhs_batching;
};

/// The result's axes are the batch axes, then the other axes of `lhs`, then those of `rhs`.
/// The shape of a dot_general's result. It throws if there can be none.
Dims dot_dims(Value lhs, Value rhs, const DotAxes& axes);
Value dot_general(Value lhs, Value rhs, const DotAxes& axes, Precision precision, DType result);

/// Each layout lists the positions of: batch (for the kernel, output feature), feature (input
/// feature), and the spatial axes.
struct ConvolutionLayout {
  Dims input, kernel, output;
};

/// `window` covers the spatial axes; its sizes are the kernel's.
Value convolution(Value input, Value kernel, const ConvolutionLayout& layout, Window window,
                  int64_t feature_groups, int64_t batch_groups, Precision precision, DType result);

// ---- Matrices, which are the last two axes, and Fourier transforms

/// The lower factor. Its upper triangle is unspecified, and a failure gives NaN.
Value cholesky(Value a);

struct Triangle {
  bool lower = true, unit_diagonal = false;
  bool left = true;  // a x = b, or else x a = b
};
Value triangular_solve(Value a, Value b, const Triangle& triangle);

/// As LAPACK's geqrf: R with the reflectors below it, and their factors.
Values householder_qr(Value a);
Value householder_product(Value reflectors, Value factors);

/// `kind` is FFT, IFFT, RFFT or IRFFT, along the last axis. `length` is that of the whole signal.
Value fft(Value x, std::string_view kind, int64_t length);

// ---- Gather and scatter

/// What a gather or scatter addresses. The last axis of `indices` holds one coordinate for each of
/// the operand's `indexed` axes. The operand's `batching` axes run in step with the axes
/// `index_batching` of `indices`. Its other axes are taken whole, and lie at the positions `window`
/// of the gathered (or scattered) tensor, whose remaining axes are those of `indices`.
struct Addressing {
  Dims indexed, window, batching, index_batching;
};

/// Clamps coordinates that are out of range.
Value gather(Value operand, Value indices, const Addressing& addressing);
/// Skips coordinates that are out of range. `combine` gets the old element and the update.
Value scatter(Value operand, Value indices, Value updates, const Addressing& addressing,
              const Combiner& combine);

// ---- Collectives. They join or split the first axis.

/// Lists of one length, which between them hold each replica of the program once.
using ReplicaGroups = std::vector<Dims>;

Value replica_id(Builder& builder);
Value all_reduce(Value x, const ReplicaGroups& groups, const Combiner& combine);
Value all_gather(Value x, const ReplicaGroups& groups);
Value reduce_scatter(Value x, const ReplicaGroups& groups, const Combiner& combine);
/// One of those two again, on `x` and along any axis.
Value along(const Instruction& collective, Value x, int64_t axis);
Value all_to_all(Value x, const ReplicaGroups& groups);

}  // namespace torch_tpu::hlo
