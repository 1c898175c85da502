#pragma once

#include <pybind11/pybind11.h>

namespace torch_tpu {

/// What the tools that explain a run are built on.
void bind_watching(pybind11::module_& m);

}  // namespace torch_tpu
