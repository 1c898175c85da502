// Has a language model's last product, its softmax and their gradients go a block of tokens at a
// time, so that the logits are never held whole.
#pragma once

#include "hlo/builder.h"

namespace torch_tpu::hlo {

/// Rewrites the builder's function, and gives its new `results`. It leaves logits alone that are a
/// result, or that anything uses whole. The backward pass joins the forward pass's loop unless its
/// first gradient depends on the loss, and then it computes the logits again.
Values with_blocked_logits(Builder& builder, Values results, int64_t block_rows);

}  // namespace torch_tpu::hlo
