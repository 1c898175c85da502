// What c10d's callers wait for.
#pragma once

#include "distributed/channel.h"
#include "execution/deferral.h"

namespace torch_tpu::distributed {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

/// The results have been recorded, and the device keeps the order, so they can be used at once. To
/// wait for it only has a collective that was put off meet the other ranks.
WorkPointer recorded(std::vector<at::Tensor> results,
                     std::optional<execution::PutOff> put_off = {});

}  // namespace torch_tpu::distributed
