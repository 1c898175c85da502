// A number on the host, as Python has it.
#pragma once

#include <cstdint>

#include "hlo/type.h"

namespace torch_tpu::ops {

struct Number {
  enum class Kind : uint8_t { Bool, Int, Float, Complex };

  Kind kind = Kind::Int;
  int64_t integer = 0;  // of a Bool or Int
  double real = 0;      // of every kind
  double imag = 0;

  static Number of(int64_t value) { return {Kind::Int, value, static_cast<double>(value)}; }
  static Number of(double value) { return {Kind::Float, 0, value}; }

  bool operator==(const Number&) const = default;
  bool integral() const { return kind <= Kind::Int; }
  /// Whether PyTorch converts it to `dtype` without an overflow error.
  bool fits(hlo::DType dtype) const;
};

}  // namespace torch_tpu::ops
