#pragma once

#include <cstdint>

namespace torch_tpu::execution {

/// For tests: whether a way of running segments is taken wherever it can be, or nowhere.
enum class Choice : uint8_t { AsNeeded, Always, Never };

}  // namespace torch_tpu::execution
