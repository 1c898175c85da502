// How a lowering is written and registered. CONTRIBUTING.md walks through it.
//
// A lowering is a function whose parameters follow the op's schema; it may leave out the last ones.
// Each parameter's type says what the program depends on:
//
//   Value, optional<Value>, Values   tensors on the device
//   Indices                          index tensors, each of which may be absent
//   Type                             a tensor of which only the shape and dtype are read
//   Operand, optional<Operand>       a tensor, or a number that enters the program as an argument
//   Factor                           the same, except that the integer 1 is left out of the program
//   int64_t, double, bool, Number, Dims, string_view, DType, and optional<> of each
//                                    structural: another value is another program
//
// Op&, Precision and Random may stand anywhere, and stand for no argument of the schema.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "ops/translation.h"

namespace torch_tpu::ops {

// Lowerings read like formulas, with the builder's ops unqualified.
using namespace hlo;  // NOLINT(*-using-namespace)

using Maybe = std::optional<Value>;
using Indices = std::vector<Maybe>;

class Operand {
 public:
  Operand(const Op& op, const Argument& argument) : op_(&op), argument_(&argument) {}

  bool is_number() const { return argument_->kind == Argument::Kind::Scalar; }
  /// Where a Guard finds a number.
  uint32_t index() const { return argument_->index; }
  Value tensor() const { return op_->tensor(index()); }
  Value to(DType dtype) const {
    return is_number() ? op_->scalar(index(), dtype) : convert(tensor(), dtype);
  }

 protected:
  const Argument& argument() const { return *argument_; }

 private:
  const Op* op_;
  const Argument* argument_;
};

class Factor : public Operand {
 public:
  using Operand::Operand;

  bool is_one() const { return argument().kind == Argument::Kind::Number; }
  Value operator*(Value x) const { return is_one() ? x : to(x.dtype()) * x; }
};

/// The key of one call's random numbers, as two 32-bit words.
struct Random {
  Value low, high;
};

enum class Param : uint8_t {
  Tensor,
  Indices,
  Shape,
  Operand,
  Factor,
  Constant,
  DType,
  // These stand for no argument of the schema.
  Context,
  Precision,
  Random,
};

/// How the results of an op that is not structured are laid out.
enum class Strides : uint8_t {
  Contiguous,
  Pointwise,  // as TensorIterator would
  LikeFirst,  // in the order of the first tensor, for results of its rank
  Gradients,  // each in the order of the tensor that stands one place later than it
  Channels,   // channels last if an input is
  Columns,    // column-major matrices, as LAPACK gives them, for results of the first tensor's rank
              // or more
  Fourier,    // with the transformed axes innermost
  HalvedFourier,  // the same, to or from a real signal
};

struct Lowering {
  std::function<Values(Op&)> lower;
  std::vector<Param> params;
  Strides strides;
};

/// Every lowering, by its op's name and overload, such as "aten::add.Tensor".
const std::map<std::string, Lowering, std::less<>>& lowerings();

/// `names` are separated by spaces, and are in the aten namespace unless they say otherwise.
bool define(std::string_view names, const Lowering& lowering);

/// The type in which an elementwise op computes.
enum class Math : uint8_t {
  Exact,    // the promoted type itself
  Widened,  // the same, with float32 for narrower floats
  Float,    // the same, with the default float type for integers
  /// As `Widened`, for one sum or product. Of bfloat16 arrays that has the same bits without
  /// float32, and so is left to a TPU's own arithmetic.
  Single,
};

namespace detail {

template <typename T>
struct Optional : std::false_type {
  using Inner = T;
};
template <typename T>
struct Optional<std::optional<T>> : std::true_type {
  using Inner = T;
};

template <typename Declared>
constexpr Param param_of(bool pointwise) {
  using T = Optional<std::remove_cvref_t<Declared>>::Inner;
  if (std::is_same_v<T, Value>) return pointwise ? Param::Operand : Param::Tensor;
  if (std::is_same_v<T, Values>) return Param::Tensor;
  if (std::is_same_v<T, Indices>) return Param::Indices;
  if (std::is_same_v<T, Type>) return Param::Shape;
  if (std::is_same_v<T, Operand>) return Param::Operand;
  if (std::is_same_v<T, Factor>) return Param::Factor;
  if (std::is_same_v<T, DType>) return Param::DType;
  if (std::is_same_v<T, Op>) return Param::Context;
  if (std::is_same_v<T, Precision>) return Param::Precision;
  if (std::is_same_v<T, Random>) return Param::Random;
  return Param::Constant;
}

/// Turns Arguments into a lowering's parameters.
class Reader {
 public:
  explicit Reader(Op& op) : op_(op) {}
  /// For an elementwise op, whose Values arrive in the type that it computes in.
  Reader(Op& op, Math math);

  template <typename T>
  decltype(auto) get(size_t i) const {
    const Argument& argument = op_.operation().arguments.at(i);
    if constexpr (std::is_same_v<T, Op>) {
      return op_;
    } else if constexpr (Optional<T>::value) {
      return argument.kind == Argument::Kind::None ? T{}
                                                   : T{read<typename Optional<T>::Inner>(argument)};
    } else {
      require(argument.kind != Argument::Kind::None, "argument ", i, " must not be None");
      return read<T>(argument);
    }
  }

  Values finish(Value result) const;
  static Values finish(Values results) { return results; }

 private:
  template <typename T>
  T read(const Argument& argument) const;

  Op& op_;
  std::optional<DType> promoted_, compute_;
};

template <typename R, typename... P>
Lowering wrap(R (*function)(P...), Strides strides, std::optional<Math> math) {
  const auto lower = [function, math](Op& op) {
    const Reader reader = math ? Reader(op, *math) : Reader(op);
    return [&]<size_t... I>(std::index_sequence<I...>) {
      // Braces fix the order of evaluation, and with it the program's text.
      return reader.finish(
          std::apply(function, std::tuple<decltype(reader.get<std::remove_cvref_t<P>>(I))...>{
                                   reader.get<std::remove_cvref_t<P>>(I)...}));
    }(std::index_sequence_for<P...>{});
  };
  return {lower, {param_of<P>(math.has_value())...}, strides};
}

bool define_lowering(std::string_view names, auto function, Strides strides = Strides::Contiguous) {
  return define(names, wrap(+function, strides, std::nullopt));
}

bool define_pointwise(std::string_view names, Math math, auto function) {
  return define(names, wrap(+function, Strides::Pointwise, math));
}

}  // namespace detail

#define TORCH_TPU_JOIN_(a, b) a##b
#define TORCH_TPU_JOIN(a, b) TORCH_TPU_JOIN_(a, b)
#define TORCH_TPU_AT_LOAD [[maybe_unused]] const bool TORCH_TPU_JOIN(kDefined, __COUNTER__)

/// LOWER(names, function[, strides])
#define LOWER(...) TORCH_TPU_AT_LOAD = detail::define_lowering(__VA_ARGS__)

/// POINTWISE(names, a Math, function). Each Value parameter takes a tensor or a
/// number, already converted; the result is converted back and broadcast.
#define POINTWISE(names, math, ...) \
  TORCH_TPU_AT_LOAD = detail::define_pointwise(names, Math::math, __VA_ARGS__)

}  // namespace torch_tpu::ops
