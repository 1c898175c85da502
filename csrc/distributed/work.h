// What c10d's callers wait for.
#pragma once

#include "distributed/channel.h"

namespace torch_tpu::distributed {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

/// A collective has been launched or recorded when its call returns, and the device keeps the
/// order.
WorkPointer finished(std::vector<at::Tensor> results);

WorkPointer sending(Channel& channel, const at::Tensor& x, int to, int tag);
/// `x` gets its value when the work is waited for.
WorkPointer receiving(Channel& channel, const at::Tensor& x, std::optional<int> from, int tag);

}  // namespace torch_tpu::distributed
