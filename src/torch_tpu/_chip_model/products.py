"""What dot products and convolutions ask of the matrix units."""

import math
from typing import NamedTuple

from torch_tpu._chip_model.hardware import Design, Work
from torch_tpu._chip_model.hlo import LANES, SUBLANES, Op, round_up

#: bfloat16 passes over float32 operands, by XLA's precision: DEFAULT, HIGH and HIGHEST.
PASSES = (1, 3, 6)


class Matmul(NamedTuple):
    """`batch` products of a matrix of `rows` by `depth` and one of `depth` by `columns`."""

    batch: float
    rows: int
    depth: int
    columns: int

    @property
    def flops(self) -> float:
        return 2 * math.prod(self)

    def issued_flops(self, side: int) -> float:
        """One operand is loaded in squares, which takes as long as streaming `side` rows past."""
        area = min(
            max(round_up(streamed, SUBLANES), side) * round_up(loaded, side)
            for streamed, loaded in ((self.rows, self.columns), (self.columns, self.rows))
        )
        return 2 * self.batch * area * round_up(self.depth, side) if self.flops else 0


def _dot(op: Op) -> Matmul:
    axes = op.fields.message(30)
    left, right = (operand.array for operand in op.operands[:2])
    depth, batch = (math.prod(left.shape[axis] for axis in axes.integers(n)) for n in (1, 3))
    shared = max(batch * depth, 1)
    return Matmul(batch, left.size // shared, depth, right.size // shared)


def _convolution(op: Op) -> Matmul:
    axes, kernel = op.fields.message(16), op.operands[1].array
    groups = max(op.fields.integer(50), 1) * max(op.fields.integer(58), 1)
    features = max(kernel.shape[axes.integer(4)], 1)
    # The holes of a dilated input, as in a strided convolution's gradient, are skipped.
    holes = math.prod(max(each.integer(6), 1) for each in op.fields.message(15).messages(1))
    depth = -(-kernel.size // (features * holes))
    return Matmul(groups, op.array.size // features, depth, features // groups)


def precision(op: Op) -> int:
    """0 for one pass."""
    return max(op.fields.message(51).integers(1), default=0)


def passes(op: Op, design: Design) -> float:
    kind, bits, *_ = max((each.array for each in op.operands[:2]), key=lambda array: array.bits)
    if bits <= 16:
        return 0.5 if bits <= 8 and kind in design.fast_kinds else 1
    words = bits // (64 if kind == "complex" else 32)
    each = PASSES[-1] if kind == "int" or words > 1 else PASSES[precision(op)]
    return each * words**2 * (4 if kind == "complex" else 1)


def add(work: Work, op: Op, design: Design) -> None:
    matmul = _dot(op) if op.opcode == "dot" else _convolution(op)
    work.flops += matmul.flops
    if min(matmul[1:]) == 1:
        # The compiler turns a product with a vector into multiplying and summing.
        work.vector_ops += 3 * matmul.flops / 2 / (SUBLANES * LANES)
    else:
        work.issued_flops += matmul.issued_flops(design.matrix_side) * passes(op, design)
