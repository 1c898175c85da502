"""Prices StableHLO from a model of the chip, with no TPU compiler. See docs/chip_model.md."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch_tpu._chip_model import fusion, hlo, kernels, layouts, memory, schedule, work
from torch_tpu._chip_model.hardware import DESIGNS, LAUNCH_SECONDS, RATES, Rates, Work
from torch_tpu_autoload.chips import CHIPS


class Pass(NamedTuple):
    """One walk over memory."""

    #: Its product, or else the op that it computes last.
    op: hlo.Op
    work: Work
    runs: int
    #: All that it computes, and the arrays that it is the first to write.
    ops: Collection[hlo.Op] = ()
    made: Collection[hlo.Op] = ()


@dataclass(frozen=True)
class Projection:
    """For one launch. None of it is a measurement."""

    chip: str
    passes: list[Pass]
    liveness: memory.Liveness
    #: How often each kind of op runs whose arithmetic, or number of trips, is not known.
    unpriced: dict[str, int]

    def seconds_at(self, rates: Rates) -> float:
        return LAUNCH_SECONDS + sum(x.runs * x.work.seconds(self.chip, rates) for x in self.passes)

    def seconds_of(self, one: Pass) -> float:
        return one.runs * one.work.seconds(self.chip, RATES[self.chip])

    @cached_property
    def seconds(self) -> float:
        return self.seconds_at(RATES[self.chip])

    @cached_property
    def seconds_by_kind(self) -> dict[str, float]:
        kinds = defaultdict(float, {"launches": LAUNCH_SECONDS})
        for each in self.passes:
            kinds[work.kind(each.op, each.work)] += self.seconds_of(each)
        return dict(kinds)

    @cached_property
    def peak_bytes(self) -> int:
        """With its arguments and results."""
        return max(self.liveness.usage())

    @cached_property
    def arguments(self) -> list[hlo.Op]:
        return self.liveness.region.arguments

    @property
    def flops(self) -> float:
        return sum(each.runs * each.work.flops for each in self.passes)

    @property
    def bytes_accessed(self) -> float:
        return sum(each.runs * each.work.bytes for each in self.passes)


class _Walk:
    def __init__(self, module: hlo.Module, chip: str) -> None:
        self._module, self._design = module, DESIGNS[chip]
        self._memory_bytes = CHIPS[chip].memory_gib << 30
        self._scratch: dict[hlo.Op, int] = {}
        self.passes: list[Pass] = []
        self.unpriced = Counter(["partitioning"] * module.is_partitioned)

    def region(self, region: hlo.Region, runs: int) -> memory.Liveness:
        """Adds its passes."""
        fusions = schedule.in_order(fusion.fuse(region, self._memory_bytes))
        donated = self._module.donated if region is self._module.entry else region.arguments
        kept = set(region.arguments).difference(donated)
        for each in (each for each in fusions if not each.is_view):
            op = each.product or each.outputs[0]
            if op.opcode in ("while", "conditional"):
                self._control(op, runs)
                continue
            if op.opcode in memory.IN_PLACE and op.operands[0] in kept:
                self.passes.append(Pass(op, Work(bytes=2 * op.bytes), runs))
            if op.opcode == "ragged-dot" and op.array.bits < 32:
                self._scratch[op] = 4 * op.array.size
            (*copies, main), is_known = work.count(each, self._design)
            self.passes += [Pass(op, one, runs, each.ops) for one in copies]
            self.passes.append(Pass(op, main, runs, each.ops, each.outputs))
            if not is_known:
                self.unpriced[op.fields.text(28) or op.opcode] += runs
        return memory.Liveness(region, fusions, donated, self._scratch)

    def _control(self, op: hlo.Op, runs: int) -> None:
        """Every branch is counted, and one trip of a loop whose trips are not known.

        Where only some branches have a kernel, the others stand in for it, and are left out.
        """
        regions = op.regions
        if op.opcode == "conditional":
            regions = [each for each in regions if any(map(kernels.is_pallas, each.ops))] or regions
        trips = hlo.trip_count(op) if op.opcode == "while" else None
        if trips is None:
            self.unpriced[op.opcode] += runs
        self._scratch[op] = max(
            max(self.region(region, runs * (1 if trips is None else trips)).usage())
            - sum(each.bytes for each in region.arguments)
            for region in regions
        )


def project(stablehlo: str, chip: str) -> Projection:
    if chip not in DESIGNS:
        raise ValueError(f"chip must be one of {', '.join(DESIGNS)}, but is {chip!r}")
    module = hlo.parse(stablehlo)
    walk = _Walk(module, chip)
    liveness = walk.region(module.entry, 1)
    copies = [
        Pass(op, Work(bytes=2 * op.bytes, kind="copies into another layout"), 1, op.users)
        for op in layouts.copied(module.entry)
    ]
    return Projection(chip, walk.passes + copies, liveness, dict(walk.unpriced))
