"""Kernels whose work follows from their operands: attention, paged or not, and grouped products."""

import base64
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

from torch_tpu._chip_model import products
from torch_tpu._chip_model.hardware import Design, Work
from torch_tpu._chip_model.hlo import LANES, SUBLANES, Op, round_up
from torch_tpu._chip_model.products import Matmul

#: For each sequence of a call of paged attention, its queries and its keys.
Sequences = Sequence[tuple[int, int]]

_REGISTER = SUBLANES * LANES
# Vector operations for a register of scores. The softmax takes a maximum, a difference, an
# exponential, a sum and a cast. A mask takes two indices, a comparison and a choice, and
# segment ids one more of each of the last two.
_SOFTMAX_OPS, _MASK_OPS, _SEGMENT_OPS = 6, 4, 2
#: JAX's splash attention masks every block that it visits. With this attribute it stands for
#: Tokamax's, whose timings are published, and which masks only those that are partly hidden.
AS_TOKAMAX = "as_tokamax"
# To start the copy of one page. From JAXBench's paged attention on v6e.
_PAGE_CYCLES = 19
# XLA's own grouped product is a kernel with blocks of this side.
_RAGGED_BLOCK = 512


def _config(op: Op) -> dict[str, Any]:
    return dict(json.loads(op.fields.text(43) or "{}").get("custom_call_config", {}))


def _body(op: Op) -> bytes:
    return base64.b64decode(_config(op).get("body", ""))


def _elements(op: Op) -> bytes:
    """Of a constant of int8. XLA writes one whose elements are equal as a broadcast."""
    if op.opcode == "get-tuple-element" and op.operands[0].opcode == "opt-barrier":
        return _elements(op.operands[0].operands[0].operands[op.tuple_index])  # as in a checkpoint
    if op.opcode == "broadcast":
        source = op.operands[0]
        return _elements(source) * op.array.size if source.array.size == 1 else b""
    return op.fields.message(8).data(15)


def _splash(op: Op, design: Design) -> Work | None:
    metadata = json.loads(op.attribute("kernel_metadata") or "{}")
    blocks = json.loads(metadata.get("xprof_metadata", "{}"))
    floats = [each.array for each in op.operands if each.array.kind == "float"]
    tables = [each for each in op.operands[:3] if each.array[:2] == ("int", 8)]
    phase = next((each for each in ("", "_dq", "_dkv") if f"block_q{each}" in blocks), None)
    if phase is None or len(tables) < 2 or not (table := _elements(tables[1])):
        return None
    rows, keys = blocks[f"block_q{phase}"], blocks[f"block_kv{phase}"]
    query, _, value = floats[:3]
    width, value_width = query.shape[-1], value.shape[-1]
    # The table has, for each block of scores, 0 if it is skipped, 1 if masked and 2 if whole.
    heads = math.prod(query.shape[:-2]) / tables[1].array.shape[0]
    visited = heads * (len(table) - table.count(0))
    # Beside its tables it takes one array for a mask, and two for segment ids.
    after_tables = itertools.dropwhile(lambda each: each.array.kind != "float", op.operands)
    segments, masks = divmod(sum(each.array.kind != "float" for each in after_tables), 2)
    masked = heads * table.count(1) if op.attribute(AS_TOKAMAX) else visited * masks
    vector_ops = visited * (_SOFTMAX_OPS + segments * _SEGMENT_OPS) + masked * _MASK_OPS

    scores, weighted = Matmul(visited, rows, width, keys), Matmul(visited, rows, keys, value_width)
    score_gradient = Matmul(visited, rows, value_width, keys)
    query_gradient = Matmul(visited, rows, keys, width)
    matmuls = {
        "": [scores, weighted],
        "_dq": [scores, score_gradient, query_gradient],
        "_dkv": [scores, score_gradient, weighted, query_gradient],
    }[phase]
    # The fused form also returns a part of the queries' gradient for each block of keys.
    if phase == "_dkv" and any(len(array.shape) > len(query.shape) for array in op.arrays):
        matmuls.append(query_gradient)
    registers = rows * keys / _REGISTER
    return Work(
        flops=sum(each.flops for each in matmuls),
        issued_flops=sum(each.issued_flops(design.matrix_side) for each in matmuls),
        vector_ops=registers * vector_ops,
        grid_steps=heads * len(table),
        kind="attention kernels",
    )


def _megablox(op: Op, design: Design) -> Work | None:
    tables = [each.array.shape for each in op.operands if each.array.kind == "int"]
    floats = [each.array.shape for each in op.operands if each.array.kind == "float"]
    if [len(each) for each in tables] != [0, 1, 1, 1, 1] or not floats or len(floats[0]) != 2:
        return None
    groups, most_tiles = tables[1][0] - 1, tables[2][0]
    rows, depth = floats[0]
    stated = _config(op).get("cost_estimate", {})
    flops = 2 * rows * depth * op.array.shape[-1]
    if stated.get("flops") != flops:
        return None
    tile = rows // (most_tiles - groups + 1)
    # A tile is visited once more for each border of a group that falls inside it.
    matmul = Matmul(most_tiles, tile, depth, op.array.shape[-1])
    return Work(
        flops=flops,
        issued_flops=matmul.issued_flops(design.matrix_side),
        grid_steps=most_tiles,
        kind="grouped product kernels",
    )


def _ragged_paged(op: Op, design: Design, sequences: Sequences) -> Work:
    """For each block of queries that a sequence has rows in, it visits all its blocks of keys."""
    (_, heads, width), cache = op.operands[5].array.shape, op.operands[6].array
    rows, pages, window = map(int, (op.attribute("paged_blocks") or "").split())
    _, page, both, _ = cache.shape
    keys, visits, start = pages * page, 0, 0
    for new, held in (each for each in sequences if each[0]):
        skipped = max(held - new - window + 1, 0) // page * page if window else 0
        visits += (-(-(start + new) // rows) - start // rows) * -(-(held - skipped) // keys)
        start += new
    products_of = visits * both // 2, rows * heads * 2 // both
    matmuls = Matmul(*products_of, width, keys), Matmul(*products_of, keys, width)
    return Work(
        flops=sum(4 * new * (held - new / 2) * heads * width for new, held in sequences),
        issued_flops=sum(each.issued_flops(design.matrix_side) for each in matmuls),
        vector_ops=visits * rows * heads * keys / _REGISTER * (_SOFTMAX_OPS + _MASK_OPS),
        serial_cycles=visits * pages * _PAGE_CYCLES,
        bytes=visits * keys * both * width * cache.bits // 8 + op.operands[5].bytes + op.bytes,
        kind="paged attention kernels",
    )


def _paged(op: Op, design: Design, sequences: Sequences) -> Work | None:
    """The lengths are data. Unless they are given, every page in the table is taken to be full."""
    if sequences and op.attribute("paged_blocks"):
        return _ragged_paged(op, design, sequences)
    body = _body(op)
    shapes = [each.array.shape for each in op.operands]
    ranks = [len(each) for each in shapes]
    if b"ragged_paged_attention_kernel" in body and ranks == [1, 2, 1, 1, 1, 3, 4]:
        query, cache = (each.array for each in op.operands[5:])
        (_, page, both, width), copies = cache.shape, 1
        heads = both // 2
    elif b"paged_flash_attention_kernel" in body and ranks[:4] == [1] * 4 and ranks[5:6] == [4]:
        query, cache = (each.array for each in op.operands[4:6])
        heads, _, page, width = cache.shape
        copies = heads * len(shapes[5:])
    else:
        return None
    batch, pages = shapes[0][0], math.prod(shapes[1])
    rows, keys = -(-query.size // (width * heads * batch)), pages * page // batch
    matmuls = Matmul(batch * heads, rows, width, keys), Matmul(batch * heads, rows, keys, width)
    scores = batch * heads * round_up(rows, SUBLANES) * keys / _REGISTER
    return Work(
        flops=sum(each.flops for each in matmuls),
        issued_flops=sum(each.issued_flops(design.matrix_side) for each in matmuls),
        vector_ops=scores * (_SOFTMAX_OPS + _MASK_OPS),
        serial_cycles=pages * copies * _PAGE_CYCLES,
        bytes=2 * pages * page * heads * width * cache.bits // 8 + query.padded_bytes + op.bytes,
        kind="paged attention kernels",
    )


def is_pallas(op: Op) -> bool:
    return op.fields.text(28) == "tpu_custom_call"


def pallas(op: Op, design: Design, sequences: Sequences) -> Work | None:
    """Its arithmetic, if it is known. XLA drops a kernel's name, so its signature tells."""
    work = _splash(op, design) or _megablox(op, design) or _paged(op, design, sequences)
    if work and b"contract_precision<fp32>" in _body(op):
        work.issued_flops *= products.PASSES[-1]
    return work


def ragged_dot(op: Op, design: Design) -> list[Work]:
    """Its kernel writes float32, which a second pass rounds."""
    left, _, sizes = (each.array for each in op.operands)
    ragged = op.fields.message(90).integers(2)[0]
    rows, groups = left.shape[ragged], sizes.shape[-1]
    depth, columns = left.size // max(rows, 1), op.array.shape[-1]
    tile = min(rows, _RAGGED_BLOCK)
    tiles = -(-rows // _RAGGED_BLOCK)
    matmul = Matmul(tiles, tile, depth, columns)
    across, down = (-(-length // _RAGGED_BLOCK) for length in (columns, depth))
    sums = 4 * op.array.size
    kernel = Work(
        flops=2 * rows * depth * columns,
        issued_flops=matmul.issued_flops(design.matrix_side) * products.passes(op, design),
        bytes=tiles * depth * (tile * across + columns) * left.bits // 8 + sums,
        grid_steps=tiles * across * down if tile == _RAGGED_BLOCK else 0,
    )
    # The timings grow by this with the number of groups, however many rows there are.
    borders = max(min(groups, rows) - 1, 0)
    first_loads = Work(bytes=borders * depth * columns * left.bits // 8)
    if depth % LANES or columns % LANES:
        first_loads.bytes += 2 * sum(each.bytes for each in op.operands)  # padded copies
    return [first_loads, kernel, *[Work(bytes=sums + op.bytes)] * (op.array.bits < 32)]
