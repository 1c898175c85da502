#pragma once

#include <pybind11/pybind11.h>

namespace torch_tpu {

/// What torch.compile, export and JAX functions are built on.
void bind_captures(pybind11::module_& m);

}  // namespace torch_tpu
