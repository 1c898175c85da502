// Rewrites a program for exact sizes as one for all sizes within some bounds.
//
// Every value is padded, and what its padding holds is unknown. An instruction that looks along a
// padded axis first fills the padding with what leaves its result alone.
#pragma once

#include "bounds/axes.h"

namespace torch_tpu::bounds {

class Rewriter {
 public:
  /// `translation` gets the new program, whose last parameter holds the lengths.
  Rewriter(const Outline& outline, const Plan& plan, const Dims& bounds,
           ops::Translation& translation)
      : outline_(outline),
        plan_(plan),
        bounds_(bounds),
        translation_(translation),
        axes_(translation, bounds),
        values_(outline.builder().value_count()) {}

  hlo::Type buffer_type(Value exact) const;
  /// Gives the results, from parameters. Both are of their buffer_type.
  Values run(const Values& parameters);
  /// A result of each instruction that cannot take its bounded sizes. If there is any, the new
  /// program is of no use.
  const Values& refused() const { return refused_; }

 private:
  // rewriter.cpp. Values that are called `exact`, and those of instructions, are the old ones.
  const Layout& layout(Value exact, int64_t axis) const {
    return plan_.layout(outline_, exact, axis);
  }
  hlo::Type padded_type(Value exact) const;
  bool varies(Value exact) const;
  bool varies(const Instruction& instruction) const;
  hlo::Term amount(const Instruction& instruction, size_t i) const;
  int64_t fixed_amount(const Instruction& instruction, size_t i) const;
  Values operands(const Instruction& instruction) const;
  Values inline_region(const hlo::Region& region, const Values& arguments);
  void step(const Instruction& instruction);
  Values rewrite(const Instruction& instruction);
  Values copy(const Instruction& instruction, Values operands);
  Values constant(const Instruction& instruction);
  Values table(const Instruction& instruction);
  Values iota(const Instruction& instruction);
  Values over_batches(const Instruction& instruction);

  // movements.cpp
  Value clamped_start(Value start, const Layout& whole, const Layout& part) const;
  Values reshape(const Instruction& instruction);
  Values slice(const Instruction& instruction);
  Values dynamic_slice(const Instruction& instruction);
  Values dynamic_update_slice(const Instruction& instruction);
  Values concatenate(const Instruction& instruction);
  Values pad(const Instruction& instruction);
  Values reverse(const Instruction& instruction);
  Value coordinates(const Instruction& instruction, bool clamp) const;
  Values gather(const Instruction& instruction);
  Values scatter(const Instruction& instruction);

  // reductions.cpp
  Value filled(Value exact, const Dims& axes, const hlo::Term& fill) const;
  Value compacted(Value exact, const Dims& axes, const hlo::Term& fill) const;
  Value spread(Value x, const Dims& axes, Value exact) const;
  Values reduce(const Instruction& instruction);
  Values dot_general(const Instruction& instruction);
  Values convolution(const Instruction& instruction);
  Values reduce_window(const Instruction& instruction);
  Values select_and_scatter(const Instruction& instruction);
  Values sort(const Instruction& instruction);
  Values top_k(const Instruction& instruction);
  Values kernel(const Instruction& instruction);

  const Outline& outline_;
  const Plan& plan_;
  const Dims& bounds_;
  ops::Translation& translation_;
  Axes axes_;
  Values values_;  // by the old value's id
  Values refused_;
  bool in_reducer_ = false;  // which can use no value from outside
};

}  // namespace torch_tpu::bounds
