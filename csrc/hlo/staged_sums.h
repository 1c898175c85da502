// A remedy for the order in which XLA's CPU compiler sums.
#pragma once

#include <string>
#include <string_view>

namespace torch_tpu::hlo {

/// A builder's text, in which each floating-point sum goes over a few axes at a time.
///
/// The compiler makes a sum a tree with up to 32 terms of *each* axis in a node, which it adds one
/// by one. Over three axes that is a chain of 32,768 roundings, and over five, ones stop adding up
/// at 2^24. It makes such sums itself, from a sum of a reshape or of another sum, so a barrier
/// stands before each stage. Barriers are gone by the time that it fuses.
///
/// Even over one axis, chains of 32 have 1.6 times the error of PyTorch's sum. So the total of a
/// long float32 vector is taken mostly in float64.
std::string with_staged_sums(std::string_view text);

}  // namespace torch_tpu::hlo
