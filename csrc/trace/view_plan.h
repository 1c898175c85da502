// Derives reshape, slice, transpose and broadcast from a view's strides, and runs them either way.
#pragma once

#include <optional>
#include <vector>

#include "ops/translation.h"
#include "trace/view.h"

namespace torch_tpu::trace {

class ViewPlan {
 public:
  /// How to take the offset of one of a few equal parts of the last axis.
  enum class Parts : uint8_t {
    Moving,   // as any other, for a value that is not pending
    Fixed,    // as structure
    Assumed,  // as a scalar that a program assumes where it can, since it may depend on the rank
  };

  /// `stored` is the type of the storage's value.
  ViewPlan(const View& view, const hlo::Type& stored, Parts parts);

  /// The offsets, which `read` and `write` take as the op's scalars.
  std::vector<Scalar> scalars() const;
  /// All else that they depend on.
  std::vector<ops::Argument> structure() const;

  hlo::Value read(const ops::Op& op, hlo::Value stored) const;
  /// For a whole view, `stored` is not needed.
  hlo::Value write(const ops::Op& op, hlo::Value stored, hlo::Value update) const;

 private:
  /// A strided box within `base`.
  struct Box {
    hlo::Dims base, starts, sizes, steps;

    hlo::Dims extents() const;
  };
  struct Run {
    int64_t size, stride;
  };

  static std::optional<Box> fit(const std::vector<Run>& runs, int64_t offset, hlo::Dims base);
  hlo::DType start_type() const;
  /// The offset along the last axis, if the program can assume it.
  std::optional<int64_t> assumed_start(const ops::Op& op) const;
  hlo::Values starts(const ops::Op& op, const Box& box) const;
  hlo::Value positions(const ops::Op& op) const;
  hlo::Value signs(hlo::Value x) const;

  hlo::Type view_;
  hlo::Type base_;     // what the stored value is reinterpreted as
  hlo::Dims axes_;     // the view's axes that move through the storage, outermost first
  hlo::Dims strides_;  // theirs, if there is no box
  std::optional<Box> box_;
  hlo::Dims moving_;  // the box's axes whose starts are scalars
  bool assumes_last_ = false;
  int64_t offset_;
  bool conjugate_, negative_;
};

}  // namespace torch_tpu::trace
