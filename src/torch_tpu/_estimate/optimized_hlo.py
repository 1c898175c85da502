"""Reads the cycles that the TPU compiler expects out of its optimised program."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Message = defaultdict[int, list[Any]]

# These name or regroup buffers, and the second halves of asynchronous pairs are counted once.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_FREE |= {"copy-done", "async-done", "after-all", "partition-id", "replica-id"}
_HEAVY = {"gather", "scatter", "sort", "select-and-scatter", "dynamic-update-slice"}
# XLA's PrimitiveType
_TYPES = {1: ("bool", 1), 2: ("int8", 1), 3: ("int16", 2), 4: ("int32", 4), 5: ("int64", 8)}
_TYPES |= {6: ("uint8", 1), 7: ("uint16", 2), 8: ("uint32", 4), 9: ("uint64", 8)}
_TYPES |= {10: ("float16", 2), 11: ("float32", 4), 12: ("float64", 8), 16: ("bfloat16", 2)}
_CYCLES = re.compile(rb'"estimated_cycles":"(\d+)"')
_UNKNOWN_CYCLES = 2**63 - 1
_TRIPS = re.compile(rb'"known_trip_count":\{"n":"(\d+)"')


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def _parse(data: memoryview) -> Message:
    """A protobuf message's fields by number: integers, or the bytes of anything else."""
    fields: Message = defaultdict(list)
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 == 0:
            number, at = _varint(data, at)
            fields[tag >> 3].append(number)
            continue
        length, at = _varint(data, at) if tag & 7 == 2 else (8 if tag & 7 == 1 else 4, at)
        fields[tag >> 3].append(data[at : at + length])
        at += length
    return fields


def _integers(packed: list[memoryview]) -> Iterator[int]:
    for data in packed:
        at = 0
        while at < len(data):
            value, at = _varint(data, at)
            yield value


@dataclass(frozen=True)
class Array:
    type: str
    bytes: int
    #: With the padding of its tiles.
    padded_bytes: int


@dataclass(frozen=True)
class Summary:
    """An instruction of the entry, or of a loop, under the name of the op that it came from."""

    name: str
    cycles: int
    arrays: list[Array]
    is_argument: bool = False


def _arrays(data: memoryview) -> list[Array]:
    """Those of a ShapeProto."""
    shape = _parse(data)
    if sum(shape[2]) not in _TYPES:
        return [array for part in shape[4] for array in _arrays(part)]
    name, size = _TYPES[sum(shape[2])]
    dims = list(_integers(shape[3]))
    padded = list(dims)
    for layout in map(_parse, shape[5]):
        tile = list(_integers(_parse(layout[6][0])[1])) if layout[6] else []
        for axis, length in zip(_integers(layout[1]), reversed(tile), strict=False):
            padded[axis] = -(-dims[axis] // length) * length
    return [Array(f"{name}{dims}", size * math.prod(dims), size * math.prod(padded))]


class Instruction:
    """An HloInstructionProto."""

    def __init__(self, data: memoryview) -> None:
        self._fields = _parse(data)
        self.name, self.opcode = self._text(1), self._text(2)
        self.id = sum(self._fields[35])
        self.operands = list(_integers(self._fields[36]))
        self.called = list(_integers(self._fields[38]))
        self.tuple_index = sum(self._fields[13])
        self.comparison = self._text(63)
        self.config = b"".join(self._fields[43])

    def _text(self, number: int) -> str:
        return b"".join(self._fields[number]).decode()

    @property
    def cycles(self) -> int | None:
        found = _CYCLES.search(self.config)
        return int(found[1]) if found and int(found[1]) != _UNKNOWN_CYCLES else None

    def summary(self, times: int) -> Summary:
        name = "".join(bytes(x).decode() for data in self._fields[7] for x in _parse(data)[2])
        moves = self.opcode.endswith("-start")  # its result repeats its operand
        arrays = [] if moves else _arrays(self._fields[3][0])
        return Summary(name, (self.cycles or 0) * times, arrays, self.opcode == "parameter")

    @property
    def integer(self) -> int | None:
        """The value of a constant of 32-bit integers."""
        literals = self._fields[8] if self.opcode == "constant" else []
        return next((n for data in literals for n in _integers(_parse(data)[4])), None)


@dataclass
class Cost:
    cycles: int = 0
    unpriced: Counter[str] = field(default_factory=Counter)


class Module:
    """An HloModuleProtoWithConfig."""

    def __init__(self, serialized: bytes) -> None:
        module = _parse(_parse(memoryview(serialized))[1][0])
        self.entry = sum(module[6])
        self.computations: dict[int, dict[int, Instruction]] = {}
        self._roots: dict[int, int] = {}
        for computation in map(_parse, module[3]):
            number = sum(computation[5])
            self.computations[number] = {each.id: each for each in map(Instruction, computation[2])}
            self._roots[number] = sum(computation[6])

    def walk(self, computation: int, times: int = 1) -> Iterator[tuple[Instruction, int]]:
        """Each instruction that runs, and how often. A loop whose trips are unknown is one too."""
        instructions = self.computations[computation]
        for instruction in instructions.values():
            if instruction.opcode == "while":
                trips = self._trips(instruction, instructions)
                if trips is None:
                    yield instruction, times
                yield from self.walk(instruction.called[0], times * (1 if trips is None else trips))
            elif instruction.opcode in ("call", "conditional"):
                for called in instruction.called:
                    yield from self.walk(called, times)
            elif instruction.opcode not in _FREE:
                yield instruction, times

    def cost(self) -> Cost:
        cost = Cost()
        for instruction, times in self.walk(self.entry):
            if instruction.cycles is None:
                cost.unpriced[self.kind(instruction)] += times
            else:
                cost.cycles += instruction.cycles * times
                # A fusion is priced by its outermost product alone.
                if (nested := self._inner(instruction)["convolution"] - 1) > 0:
                    cost.unpriced["nested convolution"] += nested * times
        return cost

    def summaries(self) -> list[Summary]:
        entry = self.computations[self.entry].values()
        arguments = [(each, 1) for each in entry if each.opcode == "parameter"]
        return [each.summary(times) for each, times in [*arguments, *self.walk(self.entry)]]

    def _inner(self, instruction: Instruction) -> Counter[str]:
        """The opcodes inside a fusion."""
        opcodes: Counter[str] = Counter()
        pending = list(instruction.called) if instruction.opcode == "fusion" else []
        while pending:
            for each in self.computations[pending.pop()].values():
                opcodes[each.opcode] += 1
                pending += each.called
        return opcodes

    def kind(self, instruction: Instruction) -> str:
        """The opcode; for a fusion, with that of the op that keeps it from being priced."""
        return " ".join([*sorted(_HEAVY & self._inner(instruction).keys()), instruction.opcode])

    def _trips(self, loop: Instruction, around: dict[int, Instruction]) -> int | None:
        """Of a loop that counts from a constant, by one, to a constant."""
        if known := _TRIPS.search(loop.config):
            return int(known[1])
        body, condition = (self.computations[number] for number in loop.called)
        test = condition[self._roots[loop.called[1]]]
        if test.comparison != "LT":
            return None
        counter, limit = (condition[operand] for operand in test.operands)
        initial, final = around[loop.operands[0]], body[self._roots[loop.called[0]]]
        if (counter.opcode, initial.opcode, final.opcode) != (
            "get-tuple-element",
            "tuple",
            "tuple",
        ):
            return None
        start = around[initial.operands[counter.tuple_index]]
        while start.opcode == "copy":
            start = around[start.operands[0]]
        step = body[final.operands[counter.tuple_index]]
        by_one = step.opcode == "add" and any(body[each].integer == 1 for each in step.operands)
        if not by_one or start.integer is None or limit.integer is None:
            return None
        return max(limit.integer - start.integer, 0)
