// The c10d backend named tpu_dist.
#pragma once

#include "distributed/group.h"

namespace torch_tpu::distributed {

c10::intrusive_ptr<c10d::Backend> make_backend(int rank, int size, Group group);

}  // namespace torch_tpu::distributed
