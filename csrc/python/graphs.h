#pragma once

#include <pybind11/pybind11.h>

namespace torch_tpu {

/// Graphs of pending work, and the passes, for tests and tools.
void bind_graphs(pybind11::module_& m);

}  // namespace torch_tpu
