// Lets `cat` take the chunks of one tensor as one view. FSDP joins a chunk for each rank, of every
// weight and gradient that is not sharded along its first axis.
#include <ATen/core/List.h>

#include "base/policy.h"
#include "device/dispatch/kernel.h"

namespace torch_tpu::device {
namespace {

// Along a new first axis. Undefined unless the chunks are alike, and fill a block between them.
at::Tensor stacked(const std::vector<at::Tensor>& chunks) {
  const at::Tensor& first = chunks[0];
  const int64_t step = chunks[1].storage_offset() - first.storage_offset();
  if (step <= 0 || first.numel() == 0 || first.dim() == 0 || !on_device(first) ||
      first.suggest_memory_format() != at::MemoryFormat::Contiguous) {
    return {};
  }
  for (int64_t offset = first.storage_offset(); const at::Tensor& chunk : chunks) {
    if (!chunk.is_alias_of(first) || chunk.dtype() != first.dtype() || chunk.requires_grad() ||
        chunk.is_conj() || chunk.is_neg() || chunk.sizes() != first.sizes() ||
        chunk.strides() != first.strides() ||
        chunk.storage_offset() != std::exchange(offset, offset + step)) {
      return {};
    }
  }
  at::Tensor all = first.as_strided(hlo::concat({std::ssize(chunks)}, first.sizes().vec()),
                                    hlo::concat({step}, first.strides().vec()));
  return all.is_non_overlapping_and_dense() ? all : at::Tensor();
}

}  // namespace

void join_chunks(std::span<c10::IValue> arguments) {
  if (arguments[0].toListRef().size() < policy::kFewestJoinedChunks) return;
  const at::Tensor all = stacked(arguments[0].toTensorVector());
  if (!all.defined() || (arguments.size() > 2 && arguments[2].toTensor().is_alias_of(all))) return;
  const int64_t dim = c10::maybe_wrap_dim(arguments[1].toInt(), all.dim() - 1, false);
  arguments[0] = std::vector{all.movedim(0, dim).contiguous().flatten(dim, dim + 1)};
}

}  // namespace torch_tpu::device
