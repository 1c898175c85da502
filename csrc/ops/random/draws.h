// Random numbers, from Threefry-2x32 (Salmon et al., 2011) written as elementwise ops. Unlike
// rng_bit_generator that fuses with its consumers, and libtpu compiles it ten times faster. A draw
// depends only on the key and the element's position.
#pragma once

#include <array>

#include "ops/common.h"

namespace torch_tpu::ops {

/// 64 random bits for each element.
using RandomBits = std::array<Value, 2>;

/// For these counters.
RandomBits threefry(const Random& key, RandomBits x);
RandomBits random_words(const Random& key, const Dims& dims);
/// Another key for each value of the 32-bit scalar `number`.
Random subkey(const Random& key, Value number);

Value wide_bits(const RandomBits& words);
int significand_bits(DType dtype);
/// The multiples of 2^-bits in [0, 1).
Value fractions(const RandomBits& words, int bits);

// These are float64 if they are asked for that, and otherwise float32.

/// In [0, 1).
Value uniform(const Random& key, const Type& type);
/// In (0, 1), and symmetric about a half.
Value open_uniform(const RandomBits& words, DType dtype);
Value standard_normal(const RandomBits& words, DType dtype);

}  // namespace torch_tpu::ops
