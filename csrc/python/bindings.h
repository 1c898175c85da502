// The parts of torch_tpu._C, each in the file of its name.
#pragma once

#include <pybind11/pybind11.h>

namespace torch_tpu {

/// Which Python exception each of ours becomes.
void bind_errors(pybind11::module_& m);
void bind_estimates(pybind11::module_& m);
/// What torch.compile, export and JAX functions are built on.
void bind_captures(pybind11::module_& m);
/// Graphs of pending work, and the passes, for tests and tools.
void bind_graphs(pybind11::module_& m);
void bind_kernels(pybind11::module_& m);
/// The process groups of torch.distributed.
void bind_groups(pybind11::module_& m);
/// What the tools that explain a run are built on.
void bind_watching(pybind11::module_& m);

}  // namespace torch_tpu
