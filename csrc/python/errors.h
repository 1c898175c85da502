// Which Python exception each of ours becomes.
#pragma once

#include <pybind11/pybind11.h>

namespace torch_tpu {

void bind_errors(pybind11::module_& m);

}  // namespace torch_tpu
