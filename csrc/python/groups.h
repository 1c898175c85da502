#pragma once

#include <pybind11/pybind11.h>

namespace torch_tpu {

/// The process groups of torch.distributed.
void bind_groups(pybind11::module_& m);

}  // namespace torch_tpu
