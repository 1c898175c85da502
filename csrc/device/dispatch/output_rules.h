// What PyTorch asks of the tensor that an op in place, or with out=, writes to.
#pragma once

#include "device/dispatch/call.h"

namespace torch_tpu::device {

class OutputRules {
 public:
  OutputRules(const c10::FunctionSchema& schema, const Binding& binding, bool in_place);

  /// Raises unless `output` can take a result of `layout`, and resizes it if it may be.
  void prepare(const at::Tensor& output, const Layout& layout, Arguments arguments) const;

 private:
  void check_cast(at::ScalarType result, at::ScalarType output) const;
  void resize(const at::Tensor& output, const Layout& layout, Arguments arguments) const;

  bool in_place_;
  const char* cast_refusal_ = nullptr;  // if PyTorch has a message of its own
  bool casts_;
  bool fills_;               // every write to a place is the same, so an expanded tensor is allowed
  bool apart_;               // as in `writes_apart`
  bool updates_;             // the first argument may be the output
  bool ends_with_a_number_;  // which the CPU reads first, so it may be an element of the output
};

}  // namespace torch_tpu::device
