// Derives reshape, slice, transpose and broadcast from a view's strides, and runs them either way.
#pragma once

#include <optional>
#include <vector>

#include "ops/translation.h"
#include "trace/view.h"

namespace torch_tpu::trace {

class ViewPlan {
 public:
  /// `stored` is the type of the storage's value. `transient` says that the value is pending.
  ViewPlan(const View& view, const hlo::Type& stored, bool transient);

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
  hlo::Values starts(const ops::Op& op, const Box& box) const;
  hlo::Value positions(const ops::Op& op) const;
  hlo::Value signs(hlo::Value x) const;

  hlo::Type view_;
  hlo::Type base_;     // what the stored value is reinterpreted as
  hlo::Dims axes_;     // the view's axes that move through the storage, outermost first
  hlo::Dims strides_;  // theirs, if there is no box
  std::optional<Box> box_;
  hlo::Dims moving_;  // the box's axes whose starts are scalars
  int64_t offset_;
  bool conjugate_, negative_;
};

}  // namespace torch_tpu::trace
