// Puts the kernels in PyTorch's dispatcher.
#pragma once

#include <torch/library.h>

#include <string>
#include <vector>

namespace torch_tpu::device {

void register_kernels();
/// The lowerings that name no op which this torch lets a backend serve.
std::vector<std::string> unused_lowerings();

/// Registrations last as long as their library, and these must outlive every tensor.
torch::Library& library(torch::Library::Kind kind, const char* name,
                        std::optional<c10::DispatchKey> key);

// The kernels that are written by hand, by file.
void register_attention_kernels(torch::Library& aten, torch::Library& autograd,
                                torch::Library& own);
void register_attention_gradient(torch::Library& autograd);
void register_autocast();
void register_copy_kernels(torch::Library& aten);
void register_counting_kernels(torch::Library& aten, torch::Library& own);
void register_ctc_kernels(torch::Library& aten, torch::Library& own);
void register_derived_kernels(torch::Library& aten);
void register_factory_kernels(torch::Library& aten, torch::Library& own);
void register_fsdp_kernels();
void register_histogram_kernels(torch::Library& aten);
void register_jagged_kernels(torch::Library& aten);
void register_recurrent_layers(torch::Library& aten, torch::Library& autograd, torch::Library& own);
void register_optimizer_kernels(torch::Library& aten, torch::Library& own);
void register_packed_sequences(torch::Library& aten, torch::Library& autograd);
void register_refusals(torch::Library& aten);
void register_segment_kernels(torch::Library& aten);
void register_solver_kernels(torch::Library& aten, torch::Library& own);
void register_sparse_kernels(torch::Library& aten, torch::Library& own);
void register_storage_kernels(torch::Library& aten);
void register_tracing_kernels(torch::Library& aten);

}  // namespace torch_tpu::device
