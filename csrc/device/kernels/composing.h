// What the kernels that compose other ops share.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <string_view>
#include <vector>

namespace torch {
class Library;
}

namespace torch_tpu::device {

using at::Tensor;
using Maybe = std::optional<Tensor>;

/// Calls one of the ops in the torch_tpu namespace, and gives its results.
std::vector<c10::IValue> call_own(const char* name, std::vector<c10::IValue> arguments);

/// Has the next host read raise `message` unless all of `holds` is true.
void check_later(const Tensor& holds, std::string_view message);

/// Resizes `out` and copies `result` into it.
Tensor& write_out(const Tensor& result, Tensor& out);

/// Serves the out= overload `name` by calling the `functional` overload of the same op.
void derive_out_form(torch::Library& aten, const char* name, const char* functional = "");

/// Null if it is absent in either of PyTorch's ways.
inline const Tensor* given(const Maybe& tensor) {
  return tensor && tensor->defined() ? &*tensor : nullptr;
}

}  // namespace torch_tpu::device
