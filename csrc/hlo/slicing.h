// Computes a part of a value from parts of what it is made of, so that the whole is never held.
#pragma once

#include <map>
#include <optional>
#include <tuple>

#include "hlo/ops.h"

namespace torch_tpu::hlo {

/// Neighbouring axes, from `begin` up to `end`, that count as one.
struct Span {
  int64_t begin, end;

  /// None unless each of `axes` follows the one before.
  static std::optional<Span> of(const Dims& axes);
  Dims axes() const { return range(begin, end); }
};

/// `instruction` again, on other operands and with results of other shapes.
Values emit_like(const Instruction& instruction, Values operands, const std::vector<Dims>& results);

/// Takes `size` places from `start` on, along a span. A part keeps its value's rank: the span's
/// last axis has that size, and its others 1. Its elements are those that a slice would give.
class Slicer {
 public:
  /// `recomputes` chooses the values that are not to be held. Any other is sliced as it stands, and
  /// so is one whose instruction has no rule here.
  using Choice = std::function<bool(Value, Span)>;
  Slicer(const Term& start, int64_t size, Choice recomputes)
      : start_(start), size_(size), recomputes_(std::move(recomputes)) {}

  Value part(Value x, Span span);
  /// Those of all its results, whatever `recomputes` says of them. Empty if there is no rule.
  Values parts(const Instruction& instruction, Span span);

 private:
  Dims part_dims(Dims dims, Span span) const;
  Value cut(Value x, Span span) const;
  Value reshaped(Value x, const Dims& dims, Span span);
  Value broadcast(const Instruction& instruction, Span span);

  Term start_;
  int64_t size_;
  Choice recomputes_;
  std::map<std::tuple<uint32_t, int64_t, int64_t>, Value> made_;
  size_t depth_ = 0;
};

}  // namespace torch_tpu::hlo
