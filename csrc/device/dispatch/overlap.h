// Writes to memory that a call also reaches in another way.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

namespace torch_tpu::device {

/// Whether the CPU keeps what this op writes apart from all that it reads, other than the tensor
/// that it updates.
bool writes_apart(const c10::FunctionSchema& schema);

/// An output may be one of the inputs, unless they must be `apart`, and never only part of one.
void check_overlap(const at::Tensor& output, std::span<const c10::IValue> inputs, bool apart);

/// The CPU lets index_put_, index_fill_ and masked_fill_ write to an expanded tensor, with a
/// warning. Returns true if this is such a call, which it has then served.
bool write_to_expanded(const c10::FunctionSchema& schema, torch::jit::Stack& stack);

}  // namespace torch_tpu::device
