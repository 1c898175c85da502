// One call of a lowered op, taken apart into what the graph records and what identifies its kind.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <vector>

#include "device/bridge.h"
#include "ops/lowering.h"

namespace torch_tpu::device {

using Arguments = std::span<const c10::IValue>;

/// A lowering, matched with its op's schema.
struct Binding {
  Binding(c10::OperatorHandle op, const ops::Lowering& lowering);

  struct Slot {
    ops::Param param;
    int position = -1;      // among the lowering's parameters; -1 if it has none for this argument
    bool promotes = false;  // a number here takes part in type promotion, and may wrap around
  };

  c10::OperatorHandle op;
  const ops::Lowering& lowering;
  std::vector<Slot> slots;          // one for each argument of the schema
  int random = -1, precision = -1;  // positions among the lowering's parameters
  int generator = -1;               // index among the schema's arguments
  int dtype = -1;  // the same, of a dtype that defaults to that of the tensor written
  bool takes_indices = false;
  bool structured;
  bool has_in_place_form;
  bool is_convolution, is_cat;
};

class Call {
 public:
  /// If `described` is given, it receives the operands' types and the lowering's arguments.
  Call(const Binding& binding, Arguments arguments, ops::Operation* described = nullptr);

  /// Stands for everything that shapes, strides and argument errors depend on.
  Digest key;
  SmallVector<trace::View, 6> operands;
  /// With a place for the random key at the end, if the op takes one.
  SmallVector<trace::Scalar, 4> scalars;
  /// For each scalar, whether PyTorch raises if it does not fit the type that it is used in.
  SmallVector<bool, 4> must_fit;
  trace::Origin origin;
  c10::DeviceIndex device = -1;
  std::optional<hlo::Precision> chosen_precision;

  /// Raises unless `tensor` is on the call's device.
  void check_device(const at::Tensor& tensor);

 private:
  void take(const c10::IValue& value, const Binding::Slot& slot, ops::Argument* argument);
  void take_tensor(const at::Tensor& tensor, const Binding::Slot& slot, ops::Argument* argument);
  void take_number(const ops::Number& number, const Binding::Slot& slot, ops::Argument* argument);
  void take_scalar(const ops::Number& number, bool checked, ops::Argument* argument);

  const Binding& binding_;
  ops::Operation* described_;
};

}  // namespace torch_tpu::device
