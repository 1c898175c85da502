// Arithmetic on the host, as StableHLO defines it, for hlo/evaluation.h.
#pragma once

#include <span>

#include "hlo/builder.h"

namespace torch_tpu::hlo {

/// A tensor's elements in row-major order: an integer's value, or a float's bits.
using Cells = std::vector<int64_t>;

/// Of the floats it has float32 and bfloat16.
bool has_cells(DType dtype);
Cells cells_of(DType dtype, std::span<const std::byte> bytes);
std::vector<std::byte> bytes_of(DType dtype, const Cells& cells);
Cells converted(Cells cells, DType from, DType to);

/// Whether `apply` takes this elementwise instruction.
bool can_apply(const Instruction& instruction);
/// An operand has `count` cells, or one that stands for all.
Cells apply(const Instruction& instruction, std::span<const Cells* const> operands, size_t count);

}  // namespace torch_tpu::hlo
