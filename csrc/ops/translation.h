// The state that lowerings share while one program is built, and one lowering's view of it.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "hlo/ops.h"
#include "ops/mesh.h"
#include "ops/packing.h"

namespace torch_tpu::ops {

/// Whether an op went to a kernel.
struct KernelChoice {
  std::string op, kind;
  std::string obstacle;  // empty if it did

  auto operator<=>(const KernelChoice&) const = default;
};

class Translation {
 public:
  explicit Translation(const Target& target) : target_(target) {}

  hlo::Builder& builder() { return builder_; }
  const Target& target() const { return target_; }

  /// The packed scalars are the last parameter, so every tensor parameter must exist by now.
  hlo::Value scalar(ScalarUse use);
  /// `count` integers from number `first` on, as a vector of their low 32 bits.
  hlo::Value words(uint32_t first, int64_t count);
  /// Makes a scalar a constant of the program, for one that must stand alone.
  void fix_scalar(uint32_t index, const Number& number) { fixed_.emplace(index, number); }
  const Packing& packing() const { return packing_; }

  /// If `value` is one of the scalars and they are known, its index and what it is at present.
  std::optional<std::pair<uint32_t, Number>> known_scalar(hlo::Value value) const;
  /// Has the program serve only where that scalar is as it is at present.
  void assume_scalar(uint32_t index) {
    assumed_.emplace(index, known_scalars[index].value_or(Number{}));
  }
  const std::map<uint32_t, Number>& assumed() const { return assumed_; }

  /// Notes the choice, and gives whether no obstacle stands against the kernel, its own or another.
  bool takes_kernel(KernelChoice choice);
  /// With how often each was made.
  const std::map<KernelChoice, int>& kernel_choices() const { return kernel_choices_; }

  void check(hlo::Value holds, Error fault);
  /// The program's flag: 0, or one more than the position in `faults` of the first failed check.
  hlo::Value flag();
  /// Moves the checks from number `first` on to the end of `faults`, and gives a flag for those.
  hlo::Value withdraw_checks(size_t first, std::vector<Error>& faults);
  /// Has the checks from number `first` on fail on every replica if they fail on one.
  void share_checks(size_t first);
  const hlo::Values& checks() const { return checks_; }
  const std::vector<Error>& faults() const { return faults_; }

  /// Goes before the names of the ops that are lowered next.
  std::string scope;
  Mesh mesh;
  /// Those that the program may depend on. It may be empty.
  std::span<const std::optional<Number>> known_scalars;
  /// Why a kind of kernel cannot be used, if it cannot. Without this none is.
  std::function<std::string(const std::string& kind)> kernel_obstacle;

 private:
  const Target& target_;
  hlo::Builder builder_;
  hlo::Value words_;
  Packing packing_;
  std::map<std::pair<uint32_t, hlo::DType>, hlo::Value> scalars_;
  std::map<uint32_t, uint32_t> scalar_indices_;  // by their values' ids
  std::map<uint32_t, Number> fixed_, assumed_;
  std::map<KernelChoice, int> kernel_choices_;
  hlo::Values checks_;
  std::vector<Error> faults_;
};

class Op {
 public:
  /// `scalars` numbers the operation's scalars among those of the program.
  Op(const Operation& operation, Translation& translation, std::span<const hlo::Value> tensors,
     std::span<const uint32_t> scalars)
      : operation_(operation), translation_(translation), tensors_(tensors), scalars_(scalars) {}

  /// Runs the lowering. Gives its results, absent ones included, then the updates.
  hlo::Values lower();

  const Operation& operation() const { return operation_; }
  Translation& translation() const { return translation_; }
  std::span<const uint32_t> scalars() const { return scalars_; }
  hlo::Builder& builder() const { return translation_.builder(); }
  const Target& target() const { return translation_.target(); }

  /// The type of a structured op's result. The lowering may return another dtype, and a shape
  /// that differs in axes of size 1.
  const hlo::Type& result(size_t i = 0) const { return operation_.expected.at(i); }

  hlo::Value tensor(uint32_t index) const { return tensors_[index]; }
  hlo::Value scalar(uint32_t index, hlo::DType dtype) const {
    return translation_.scalar({scalars_[index], dtype});
  }

  /// Has the next host read raise `message` unless all of `holds` is true.
  void check(hlo::Value holds, Error::Kind kind, std::string_view message) const;

  /// Has `test` look at the scalars of every call.
  void guard(Guard test) { guards_.push_back(std::move(test)); }
  const std::vector<Guard>& guards() const { return guards_; }

  /// Writes `value` to the tensor that the lowering's parameter number `parameter` received.
  void update(uint32_t parameter, hlo::Value value);
  const std::vector<uint32_t>& updated() const { return updated_; }

 private:
  const Operation& operation_;
  Translation& translation_;
  std::span<const hlo::Value> tensors_;
  std::span<const uint32_t> scalars_;
  std::vector<Guard> guards_;
  std::vector<uint32_t> updated_;
  hlo::Values updates_;
};

/// The results of a program that holds `operation` alone.
hlo::Values lower_alone(const Operation& operation, Translation& translation);

}  // namespace torch_tpu::ops
