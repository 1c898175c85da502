"""A program as XLA parses it, with calls inlined and repeated or unused work dropped."""

import itertools
import math
import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from jaxlib import _jax

from torch_tpu._chip_model import batch_norms
from torch_tpu._chip_model.protobuf import Fields

# XLA's PrimitiveType, as a family and its bits. The others are floats of 8 bits or fewer.
_TYPES = {1: ("bool", 8), 2: ("int", 8), 3: ("int", 16), 4: ("int", 32), 5: ("int", 64)}
_TYPES |= {6: ("uint", 8), 7: ("uint", 16), 8: ("uint", 32), 9: ("uint", 64), 17: ("token", 0)}
_TYPES |= {10: ("float", 16), 11: ("float", 32), 12: ("float", 64), 16: ("bfloat", 16)}
_TYPES |= {15: ("complex", 64), 18: ("complex", 128), 21: ("int", 4), 22: ("uint", 4)}
_TUPLE = 13
# The fields of an HloInstructionProto that do not say what it computes.
_IDENTITY = {1, 7, 35, 36, 38}
# Custom calls that only say something about their operand.
_ANNOTATIONS = {"Sharding", "xla.sdy.FuncResultSharding"}
# The two ends of a `shard_map`.
_TO_LOCAL, _TO_GLOBAL = "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape"
_PLACEMENT = "annotate_device_placement"
#: The opcodes that stand for a placement which moves its operand.
TO_HOST, FROM_HOST = "copy-to-host", "copy-from-host"
# How XLA writes the length of an axis that has no bound.
_UNBOUNDED = 1 << 63
_NEVER_SHARED = {"parameter", "rng", "custom-call", "while", "conditional", "opt-barrier"}

#: A vector register, and a tile in memory, is 8 sublanes of 128 lanes.
SUBLANES, LANES = 8, 128


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Array(NamedTuple):
    kind: str
    bits: int
    shape: tuple[int, ...]
    #: Its kind, or "uint" or "bfloat".
    family: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> str:
        return self.kind if self.kind in ("bool", "token") else f"{self.family}{self.bits}"

    @property
    def mlir_type(self) -> str:
        """Of a 64-bit type."""
        return {"float": "f64", "int": "i64", "uint": "ui64"}.get(self.family, "complex<f64>")

    @property
    def padded_bytes(self) -> int:
        return self.padded_size * self.bits // 8

    @property
    def padded_size(self) -> int:
        return _padded_size(self.shape)


@lru_cache(maxsize=4096)
def _padded_size(shape: tuple[int, ...]) -> int:
    """The compiler tiles the two axes that waste least, and has flatter tiles for few rows."""
    size, axes = math.prod(shape), [length for length in shape if length != 1]
    if len(axes) < 2 or not size:
        return round_up(size, LANES)
    return min(
        size
        // (rows * columns)
        * round_up(rows, min(SUBLANES, 1 << (rows - 1).bit_length()))
        * round_up(columns, LANES)
        for rows, columns in itertools.permutations(axes, 2)
    )


@lru_cache(maxsize=4096)
def _arrays(data: bytes) -> tuple[Array, ...]:
    """Those of a ShapeProto."""
    shape = Fields(data)
    if shape.integer(2) == _TUPLE:
        return tuple(array for part in shape.raw[4] for array in _arrays(part))
    family, bits = _TYPES.get(shape.integer(2), ("float", 8))
    kind = {"uint": "int", "bfloat": "float"}.get(family, family)
    lengths = tuple(shape.integers(3))
    if _UNBOUNDED in lengths:
        raise ValueError("a program with dynamic shapes has no price. Give each axis its length.")
    return (Array(kind, bits, lengths, family),)


@dataclass(eq=False)
class Op:
    opcode: str
    #: Several, if its result is a tuple.
    arrays: tuple[Array, ...]
    operands: list["Op"] = field(repr=False)
    #: Its HloInstructionProto.
    fields: Fields = field(repr=False)
    regions: list["Region"] = field(default_factory=list, repr=False)
    users: list["Op"] = field(default_factory=list, repr=False)
    #: Its place in its region.
    index: int = 0
    #: Whether its result is in the host's memory.
    is_on_host: bool = False

    @property
    def array(self) -> Array:
        return self.arrays[0]

    @cached_property
    def bytes(self) -> int:
        return sum(array.padded_bytes for array in self.arrays)

    @property
    def name(self) -> str:
        """What the framework called it."""
        return self.fields.message(7).text(2)

    def attribute(self, name: str) -> str:
        """One of its frontend attributes."""
        entries = self.fields.message(68).messages(1)
        return next((entry.text(2) for entry in entries if entry.text(1) == name), "")

    @property
    def tuple_index(self) -> int:
        return self.fields.integer(13)

    @property
    def constant_integer(self) -> int | None:
        if self.opcode != "constant" or self.array.shape:
            return None
        literal = self.fields.message(8)
        unsigned = [*literal.integers(6), *literal.integers(7)]
        signed = [n - (n >> 63 << 64) for n in (*literal.integers(4), *literal.integers(5))]
        return next(iter(signed + unsigned), None)


@dataclass
class Region:
    """Each op comes after its operands."""

    ops: list[Op]
    root: Op

    @property
    def arguments(self) -> list[Op]:
        parameters = (op for op in self.ops if op.opcode == "parameter")
        return sorted(parameters, key=lambda op: op.fields.integer(9))

    @property
    def results(self) -> list[Op]:
        return self.root.operands if self.root.opcode == "tuple" else [self.root]


def origin(op: Op) -> Op:
    """What made the array, before any barriers."""
    while op.opcode == "opt-barrier" or (
        op.opcode == "get-tuple-element" and op.operands[0].opcode == "opt-barrier"
    ):
        source = op.operands[0]
        if op.opcode != "opt-barrier" and source.operands[0].opcode != "tuple":
            break
        op = source if op.opcode == "opt-barrier" else source.operands[0].operands[op.tuple_index]
    return op


def _make_a_copy(op: Op) -> bool:
    """Turns a placement into a copy to or from the host. False if its operand is there already."""
    source = origin(op.operands[0])
    if op.attribute("_xla_buffer_placement").endswith("host"):
        op.opcode, op.is_on_host = TO_HOST, True
        return not source.is_on_host
    # The proto does not say where an argument is, but only one on the host needs fetching.
    source.is_on_host |= source.opcode == "parameter"
    op.opcode = FROM_HOST
    return source.is_on_host


def _module(stablehlo: str) -> Fields:
    """Its HloModuleProto."""
    try:
        computation = _jax.mlir.mlir_module_to_xla_computation(
            stablehlo, use_tuple_args=False, return_tuple=False
        )
    except _jax.JaxRuntimeError as error:
        raise ValueError(f"XLA cannot read this program: {error}") from None
    return Fields(computation.as_serialized_hlo_module_proto())


@lru_cache(maxsize=256)
def _batch_norm(opcode: str, array: Array, axis: int) -> Fields:
    element = "bf16" if array.family == "bfloat" else f"f{max(array.bits, 16)}"
    return _module(batch_norms.expanded(opcode, array.shape, axis, element))


class _Reader:
    def __init__(self, module: Fields) -> None:
        self._computations = {each.integer(5): each for each in module.messages(3)}
        self._regions: dict[int, Region] = {}
        self.is_local = False

    def region(self, number: int) -> Region:
        if number not in self._regions:
            made: dict[object, Op] = {}
            root = self._inline(number, None, made)
            self._regions[number] = Region(_used(list(made.values()), root), root)
        return self._regions[number]

    def entry(self, number: int) -> Region:
        """Of a program that is one `shard_map`, what one device runs."""
        steps = self._computations[number].messages(2)
        work = [x for x in steps if x.text(2) not in ("parameter", "tuple", "get-tuple-element")]
        names = [x.text(28) or x.text(2) for x in work if x.text(28) not in _ANNOTATIONS]
        self.is_local = names == [_TO_LOCAL, "call", _TO_GLOBAL]
        return self.region(number)

    def _localize(self, operands: list[Op], fields: Fields, made: dict[object, Op]) -> Op:
        """Arguments take the shapes of their shards, and results keep theirs."""
        if fields.text(28) == _TO_LOCAL:
            for operand, array in zip(operands, _arrays(fields.data(3)), strict=True):
                operand.arrays = (array,)
        if len(operands) == 1:
            return operands[0]
        joined = Op("tuple", tuple(each.array for each in operands), operands, fields)
        return made.setdefault(joined, joined)

    def _inline(self, number: int, arguments: list[Op] | None, made: dict[object, Op]) -> Op:
        computation = self._computations[number]
        values: dict[int, Op] = {}
        for fields in computation.messages(2):
            operands = [values[each] for each in fields.integers(36)]
            opcode = fields.text(2)
            if opcode == "parameter" and arguments is not None:
                value = arguments[fields.integer(9)]
            elif opcode == "call":
                value = self._inline(fields.integers(38)[0], operands, made)
            elif opcode == "custom-call" and fields.text(28) in _ANNOTATIONS:
                value = operands[0]
            elif self.is_local and fields.text(28) in (_TO_LOCAL, _TO_GLOBAL):
                value = self._localize(operands, fields, made)
            elif opcode in batch_norms.OPCODES:
                expansion = _batch_norm(opcode, operands[0].array, fields.integer(25))
                value = _Reader(expansion)._inline(expansion.integer(6), operands, made)
            elif opcode == "get-tuple-element" and operands[0].opcode == "tuple":
                value = operands[0].operands[fields.integer(13)]
            else:
                value = self._make(opcode, operands, fields, made)
            values[fields.integer(35)] = value
        return values[computation.integer(6)]

    def _make(self, opcode: str, operands: list[Op], fields: Fields, made: dict[object, Op]) -> Op:
        arrays = _arrays(fields.data(3))
        if opcode in ("reshape", "broadcast") and arrays == operands[0].arrays:
            return operands[0]
        regions = [self.region(number) for number in fields.integers(38)]
        op = Op(opcode, arrays, operands, fields, regions)
        if fields.text(28) == _PLACEMENT and not _make_a_copy(op):
            return operands[0]
        if opcode == "tuple":  # of shards, where the text has whole arrays
            op.arrays = tuple(array for each in operands for array in each.arrays)
        if opcode in _NEVER_SHARED:
            return made.setdefault(op, op)
        attributes = [
            (number, *values) for number, values in fields.raw.items() if number not in _IDENTITY
        ]
        bodies = [each.opcode for region in regions for each in region.ops]
        return made.setdefault((*attributes, *bodies, *operands), op)


def _used(ops: list[Op], root: Op) -> list[Op]:
    for op in reversed(ops):
        if op.users or op is root:
            for operand in dict.fromkeys(op.operands):
                operand.users.append(op)
    used = [op for op in ops if op.users or op is root or op.opcode == "parameter"]
    for index, op in enumerate(used):
        op.index = index
    return used


class Module(NamedTuple):
    entry: Region
    #: The arguments whose memory a result may take.
    donated: list[Op]
    #: Whether the compiler would divide it among several chips.
    is_partitioned: bool
    #: How many run it, as far as the text says.
    devices: int


def _count(stablehlo: str, what: str) -> int:
    found = re.search(rf"mhlo\.num_{what} = (\d+)", str(stablehlo))  # not in the proto
    return int(found[1]) if found else 1


def parse(stablehlo: str) -> Module:
    module = _module(stablehlo)
    reader = _Reader(module)
    entry = reader.entry(module.integer(6))
    donated = {each.integer(2) for each in module.message(8).messages(1)}
    donated |= {each.integer(1) for each in module.message(18).messages(1)}
    partitions, replicas = (_count(stablehlo, each) for each in ("partitions", "replicas"))
    return Module(
        entry,
        [op for place, op in enumerate(entry.arguments) if place in donated],
        partitions > 1 and not reader.is_local,
        partitions * replicas,
    )


def trip_count(loop: Op) -> int | None:
    """Of a loop that counts from a constant, by a constant, to a constant or at most to one."""
    body, condition = loop.regions
    test, initial = condition.root, loop.operands[0]
    if test.opcode != "compare" or test.fields.text(63) != "LT":
        return None
    counter, limit = test.operands
    if (counter.opcode, initial.opcode, body.root.opcode) != ("get-tuple-element", *["tuple"] * 2):
        return None
    if limit.opcode == "get-tuple-element":
        carried = body.root.operands[limit.tuple_index]
        if (carried.opcode, carried.tuple_index) == (limit.opcode, limit.tuple_index):
            limit = initial.operands[limit.tuple_index]
    if limit.opcode == "minimum":
        limit = limit.operands[1]
    step = body.root.operands[counter.tuple_index]
    strides = [each.constant_integer for each in step.operands if step.opcode == "add"]
    stride = next(filter(None, strides), None)
    start, end = initial.operands[counter.tuple_index].constant_integer, limit.constant_integer
    if start is None or end is None or stride is None or stride < 0:
        return None
    return max(-(-(end - start) // stride), 0)
