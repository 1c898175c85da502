// What the compiler could work out of a value before the program runs. StableHLO's folder and XLA's
// evaluator both get some values wrong, so the builder keeps those away from them.
#pragma once

#include <cstdint>

#include "hlo/type.h"

namespace torch_tpu::hlo {

struct Instruction;

struct Folding {
  /// In both of these, a result has at least the last of its operands'.
  enum class Source : uint8_t { Literal, Tensor, Argument };
  enum class Form : uint8_t {
    Splat,
    Table,     // a constant whose elements may differ
    Unfolded,  // made from an argument, an iota or a barrier
  };

  /// Of a result of `instruction`, or of an argument if that is null.
  static Folding of(const Type& type, const Instruction* instruction);

  /// False only for a float that is computed from a float argument.
  bool possible;
  /// `Tensor` if it is computed from no argument, and from one of the user's tensors.
  Source source;
  Form form;
};

}  // namespace torch_tpu::hlo
