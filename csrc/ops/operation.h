// An op applied to particular types: what a recorded node does, apart from its data.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/digest.h"
#include "hlo/builder.h"
#include "ops/number.h"
#include "ops/target.h"

namespace torch_tpu::ops {

class Op;
class Peers;

/// What one parameter of a lowering receives.
struct Argument {
  enum class Kind : uint8_t { None, Tensor, Scalar, Shape, Number, Ints, Text, List };

  Kind kind = Kind::None;
  uint32_t index = 0;  // among the node's tensors or scalars
  hlo::Type type;      // of a Shape, or the dtype that a Number stands for
  Number number;
  hlo::Dims ints;
  std::string text;
  std::vector<Argument> items;
};

/// A test of the run-time scalars, which the memo of signatures does not see. It throws Error.
using Guard = std::function<void(std::span<const Number>)>;

/// A use of scalar `index` as `dtype`.
struct ScalarUse {
  uint32_t index;
  hlo::DType dtype;
};

struct Operation {
  std::string name;
  std::function<hlo::Values(Op&)> lower;
  std::vector<Argument> arguments;
  std::vector<hlo::Type> operands;
  uint32_t scalar_count = 0;
  hlo::DType common = hlo::DType::F32;  // PyTorch's promotion of the operands
  bool has_boolean_operand = false;     // a tensor or a number
  hlo::DType default_float = hlo::DType::F32;

  /// The results where PyTorch's shape function gave them; the lowering's are fitted to these.
  std::vector<hlo::Type> expected;

  std::shared_ptr<Peers> peers;            // of a collective
  bool gathers = false, scatters = false;  // it is an all_gather, or a reduce_scatter
  bool offloads = false, reloads = false;  // its result, or its operand, is in the host's memory
  bool is_captured = false;                // it stands for a captured graph
  size_t weight = 1;                       // how many ops it stands for

  /// Of a collective that the hosts carry out, and no program: from its operand's bytes to its
  /// result's. It is called without the global lock.
  std::function<std::vector<std::byte>(std::span<std::byte>)> relay;

  // The rest is filled by `complete`.

  /// The returned tensors that are present, then the new values of `updated`.
  std::vector<hlo::Type> results;
  std::vector<bool> present;
  std::vector<uint32_t> updated;  // parameters that are written
  std::vector<ScalarUse> scalar_uses;
  std::vector<Guard> guards;
  bool has_checks = false;
  Digest digest;
  /// The same, less all that may follow from sizes.
  uint64_t shapeless_hash = 0;

  /// Those of its operands and results, one after another.
  hlo::Dims sizes() const;

  /// What is done to an embedding table, which is the first operand.
  bool looks_up_rows() const {
    return name == "aten::embedding" || name == "aten::_embedding_bag" ||
           name == "aten::_embedding_bag_forward_only";
  }
  bool writes_rows() const { return name == "aten::index_add" || name == "aten::_index_put_impl_"; }

  /// Lowers it once on a scratch builder, which throws Error for arguments that it cannot take.
  void complete(const Target& target);
};

}  // namespace torch_tpu::ops
