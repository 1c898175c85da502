"""Counts what a fusion asks of each part of the chip."""

import math

from torch_tpu._chip_model import hlo, kernels, products
from torch_tpu._chip_model.fusion import (
    EMULATED,
    LAYOUTS,
    PRODUCTS,
    SLICES,
    TRANSCENDENTAL,
    Fusion,
)
from torch_tpu._chip_model.hardware import Design, Work
from torch_tpu._chip_model.hlo import LANES, SUBLANES, Op

_REGISTER = SUBLANES * LANES
_NO_ARITHMETIC = {"constant", "broadcast", "reshape", "bitcast", "bitcast-convert", "copy"} | SLICES
# In vector operations. A transcendental function is one trip through its unit and a correction.
_TRANSCENDENTAL_OPS, _EMULATED_OPS, _WIDE_OPS = 2, 30, 10
# To reduce or spread 8 rows across the lanes. From Tokamax's layer norms over either axis.
_ACROSS_LANES_CYCLES = 2.4
# To address a row. From `jnp.take` on v7 in the Pallas docs: 4,194,304 short rows in 18.1 ms.
_ROW_CYCLES = 8

_KINDS = {"convolution": "convolutions", "gather": "gathers", "sort": "sorts", "topk": "sorts"}
_KINDS |= dict.fromkeys(["scatter", "select-and-scatter"], "scatters")
_KINDS |= {"custom-call": "unknown kernels", "ragged-dot": "grouped products"}


def stored_bytes(op: Op) -> int:
    """The compiler keeps float32 in bfloat16 if each of its uses is a product of one pass."""
    if len(op.arrays) != 1 or op.array[:2] != ("float", 32) or not op.operands:
        return op.bytes
    if op.opcode == "get-tuple-element" or (op.opcode in LAYOUTS and _is_argument(op)):
        return op.bytes
    return op.bytes // 2 if _is_only_multiplied(op) else op.bytes


def _is_argument(op: Op) -> bool:
    return _is_argument(op.operands[0]) if op.opcode in LAYOUTS else op.opcode == "parameter"


def _is_only_multiplied(op: Op) -> bool:
    return bool(op.users) and all(
        _is_only_multiplied(user)
        if user.opcode in LAYOUTS | {"slice"}
        else user.opcode in PRODUCTS and not products.precision(user)
        for user in op.users
    )


def _shares(fusion: Fusion) -> dict[Op, float]:
    """How much of each op's result, and of each input, the fusion needs."""
    whole: dict[Op, float] = dict.fromkeys(fusion.outputs, 1)
    sliced: dict[Op, float] = {}

    def share(op: Op) -> float:
        return min(max(whole.get(op, 0), sliced.get(op, 0)), 1)

    for op in sorted(fusion.ops, key=lambda op: -op.index):
        for place, operand in enumerate(op.operands):
            if place == 0 and op.opcode in SLICES:
                part = share(op) * op.array.size / max(operand.array.size, 1)
                sliced[operand] = sliced.get(operand, 0) + part
            elif place > 0 or op.opcode != "dynamic-update-slice":
                whole[operand] = max(whole.get(operand, 0), share(op))
    return {op: share(op) for op in (*fusion.ops, *fusion.inputs)}


def _window(op: Op) -> int:
    return math.prod(each.integer(1) for each in op.fields.message(15).messages(1))


def _vector_ops(op: Op) -> float:
    if op.opcode in _NO_ARITHMETIC:
        return 0
    registers = op.array.padded_size / _REGISTER
    if op.opcode == "dynamic-update-slice":
        return op.operands[1].array.padded_size / _REGISTER
    if op.opcode in ("reduce", "reduce-window"):
        source, steps = op.operands[0].array, max(len(op.regions[0].ops) - 2 * len(op.arrays), 1)
        if op.opcode == "reduce-window":
            # A long window is a cumulative sum, which is done by doubling.
            return registers * steps * min(_window(op), 8 * math.log2(_window(op) + 1))
        return steps * source.padded_size / _REGISTER
    each = _TRANSCENDENTAL_OPS if op.opcode in TRANSCENDENTAL else 1
    if op.opcode in EMULATED or (op.opcode == "divide" and op.array.kind == "int"):
        squares = op.opcode == "power" and op.operands[1].opcode == "broadcast"
        each = 2 * _TRANSCENDENTAL_OPS if squares else _EMULATED_OPS
    # 64-bit numbers are pairs of words.
    wide = {"int": 2, "float": _WIDE_OPS}.get(op.array.kind, 4) if op.array.bits > 32 else 1
    return registers * each * wide


def _rows_across_lanes(op: Op) -> int:
    """How many rows it reduces to one number, or fills with one."""
    axes = op.fields.integers(14) if op.opcode in ("reduce", "broadcast") else []
    if op.opcode == "reduce" and len(op.operands[0].array.shape) - 1 in axes:
        return op.array.size
    if op.opcode == "broadcast" and axes and len(op.array.shape) - 1 not in axes:
        return op.operands[0].array.size
    return 0


def _fused(fusion: Fusion, design: Design) -> Work:
    shares, work = _shares(fusion), Work()
    for op in fusion.ops:
        if op.opcode in PRODUCTS:
            products.add(work, op, design)
        else:
            work.vector_ops += shares[op] * _vector_ops(op)
            registers = shares[op] * _rows_across_lanes(op) / SUBLANES
            work.serial_cycles += registers * _ACROSS_LANES_CYCLES
    work.bytes = sum(shares[op] * stored_bytes(op) for op in fusion.inputs) + sum(
        op.operands[1].bytes if op.opcode == "dynamic-update-slice" else stored_bytes(op)
        for op in fusion.outputs
    )
    return work


def _rows(moved: Op, indices: Op, index_axis: int, trips: int) -> Work:
    """Gathers and scatters go row by row."""
    shape = indices.array.shape
    rows = math.prod(length for axis, length in enumerate(shape) if axis != index_axis)
    return Work(
        serial_cycles=trips * rows * _ROW_CYCLES, bytes=(trips + 1) * moved.bytes + indices.bytes
    )


def _sort(op: Op) -> Work:
    """A bitonic network."""
    length = op.operands[0].array.shape[(op.fields.integers(14) or [-1])[0]]
    levels = max(length - 1, 0).bit_length()
    registers = sum(each.array.padded_size for each in op.operands) / _REGISTER
    # Each stage shifts, compares and chooses.
    return Work(vector_ops=3 * registers * levels * (levels + 1) / 2)


def of_transfer(op: Op, kind: str) -> Work:
    """What it asks of the chip itself."""
    touched = sum(each.bytes for each in (op, *op.operands) if not hlo.origin(each).is_on_host)
    return Work(bytes=touched, is_transfer=True, kind=kind)


def _alone(op: Op) -> Work | None:
    if op.opcode in ("replica-id", "partition-id"):
        return Work()
    if op.opcode in ("sort", "topk"):
        return _sort(op)
    if op.opcode == "select-and-scatter":
        return Work(vector_ops=4 * _window(op) * op.operands[1].array.padded_size / _REGISTER)
    if op.opcode in ("rng", "rng-bit-generator"):
        # Threefry's 20 rounds of five operations give two words.
        return Work(vector_ops=50 * op.bytes / 4 / _REGISTER)
    return None


def count(
    fusion: Fusion, design: Design, sequences: kernels.Sequences = ()
) -> tuple[list[Work], bool]:
    """Its passes over memory, and whether its arithmetic is known. If not, only its bytes count."""
    op = fusion.outputs[0]
    if fusion.is_fused:
        return [_fused(fusion, design)], True
    if op.opcode == "gather":
        return [_rows(op, op.operands[1], op.fields.message(33).integer(4), 1)], True
    if op.opcode == "scatter":
        indices, updates = op.operands[len(op.arrays)], op.operands[-1]
        return [_rows(updates, indices, op.fields.message(48).integer(4), 2)], True
    if op.opcode == "ragged-dot":
        return kernels.ragged_dot(op, design), True
    found = kernels.pallas(op, design, sequences) if kernels.is_pallas(op) else _alone(op)
    work = found or Work()
    work.bytes = work.bytes or op.bytes + sum(each.bytes for each in op.operands)
    return [work], found is not None


def multiplies_float32(op: Op) -> bool:
    is_product = op.opcode in PRODUCTS | {"ragged-dot"}
    return is_product and any(each.array[:2] == ("float", 32) for each in op.operands[:2])


def kind(op: Op, work: Work) -> str:
    """Of a pass, whose main op is `op`. The model's error is stated for each kind."""
    if work.kind:
        return work.kind
    if op.opcode == "dot":
        widest = max((each.array for each in op.operands), key=lambda array: array.bits)
        is_rounded = widest.dtype == "float32" and not products.precision(op)
        return f"{widest.dtype} products{' in one pass' * is_rounded}"
    name = _KINDS.get(op.opcode, "elementwise work and reductions")
    return f"float32 {name}" if multiplies_float32(op) else name
