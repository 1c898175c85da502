// A _foreach_ op is its element op, once for each position of its lists.
#pragma once

#include <optional>
#include <vector>

#include "device/dispatch/kernel.h"

namespace torch_tpu::device {

class ForeachKernel final : public c10::OperatorKernel {
 public:
  /// The kernel, if the arguments of `schema` are those of `element` with some made lists.
  static std::optional<ForeachKernel> match(const c10::FunctionSchema& schema,
                                            const Kernel& element);

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const;

 private:
  struct Source {
    int argument = -1;  // of the _foreach_ op; -1 for the element op's default
    bool listed = false;
  };

  explicit ForeachKernel(Kernel element) : element_(std::move(element)) {}

  Kernel element_;
  std::vector<Source> sources_;
  bool one_number_ = false;  // every element gets the same number, and no other
};

}  // namespace torch_tpu::device
