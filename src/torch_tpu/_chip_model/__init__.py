"""Prices StableHLO from a model of the chip, with no TPU compiler. See docs/chip_model.md."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch_tpu._chip_model import (
    fusion,
    hlo,
    kernels,
    layouts,
    memory,
    overlap,
    schedule,
    transfers,
    work,
)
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
    transfer: transfers.Transfer | None = None
    #: How long the core stands still for that transfer, in each run.
    waited: float = 0

    def seconds(self, chip: str, rates: Rates) -> float:
        return self.runs * (self.work.seconds(chip, rates) + self.waited)


class Traffic(NamedTuple):
    """Of one kind of transfer."""

    #: The sum of their own times, and what they add to the program's.
    seconds: float
    exposed_seconds: float
    #: What one device sends, or gets from its host.
    bytes: float


@dataclass(frozen=True)
class Projection:
    """For one launch. None of it is a measurement."""

    chip: str
    passes: list[Pass]
    liveness: memory.Liveness
    #: How often each kind of op runs whose arithmetic, or number of trips, is not known.
    unpriced: dict[str, int]

    def seconds_at(self, rates: Rates) -> float:
        return LAUNCH_SECONDS + sum(each.seconds(self.chip, rates) for each in self.passes)

    def seconds_of(self, one: Pass) -> float:
        return one.seconds(self.chip, RATES[self.chip])

    @cached_property
    def seconds(self) -> float:
        return self.seconds_at(RATES[self.chip])

    @cached_property
    def seconds_by_kind(self) -> dict[str, float]:
        kinds = defaultdict(float, {"launches": LAUNCH_SECONDS})
        for each in self.passes:
            kinds[work.kind(each.op, each.work)] += self.seconds_of(each)
        return dict(kinds)

    def _traffic(self, kind: str) -> Traffic:
        found = [(x, x.transfer) for x in self.passes if x.transfer and x.transfer.kind == kind]
        own = sum(x.runs * x.work.seconds(self.chip, RATES[self.chip]) for x, _ in found)
        return Traffic(
            own + sum(each.runs * transfer.seconds for each, transfer in found),
            sum(self.seconds_of(each) for each, _ in found),
            sum(each.runs * transfer.bytes for each, transfer in found),
        )

    @cached_property
    def communication(self) -> Traffic:
        """Between chips."""
        return self._traffic(transfers.COLLECTIVES)

    @cached_property
    def offload(self) -> Traffic:
        """To and from the host's memory."""
        return self._traffic(transfers.HOST_COPIES)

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
    def __init__(
        self,
        module: hlo.Module,
        chip: str,
        network: transfers.Network,
        sequences: kernels.Sequences,
    ) -> None:
        self._sequences = sequences
        self._module, self._chip, self._network = module, chip, network
        self._memory_bytes = CHIPS[chip].memory_gib << 30
        self._scratch: dict[hlo.Op, int] = {}
        self.passes: list[Pass] = []
        self.unpriced = Counter(["partitioning"] * module.is_partitioned)

    def region(self, region: hlo.Region, runs: int) -> memory.Liveness:
        """Adds its passes."""
        fusions = fusion.fuse(region, self._memory_bytes)
        moved = {x: found for x in fusions if (found := self._network.transfer(x.outputs[0]))}
        fusions = schedule.in_order(fusions, {x for x in moved if not moved[x].is_fetch})
        donated = self._module.donated if region is self._module.entry else region.arguments
        kept = set(region.arguments).difference(donated)
        seconds, places = {}, {}
        for each in (each for each in fusions if not each.is_view):
            places[each] = len(self.passes)
            self._add(each, moved.get(each), runs, kept)
            total = sum(
                x.seconds(self._chip, RATES[self._chip]) for x in self.passes[places[each] :]
            )
            seconds[each] = total / max(runs, 1)
        timeline = overlap.arrange(fusions, seconds, moved)
        for each, waited in timeline.waits.items():
            self.passes[places[each]] = self.passes[places[each]]._replace(waited=waited)
        return memory.Liveness(region, timeline, donated, self._scratch)

    def _add(
        self,
        fused: fusion.Fusion,
        transfer: transfers.Transfer | None,
        runs: int,
        kept: Collection[hlo.Op],
    ) -> None:
        op = fused.product or fused.outputs[0]
        if op.opcode in ("while", "conditional"):
            self._control(op, runs)
            return
        if transfer:
            own = work.of_transfer(op, transfer.kind)
            self.passes.append(Pass(op, own, runs, fused.ops, fused.outputs, transfer))
            return
        if op.opcode in memory.IN_PLACE and op.operands[0] in kept:
            self.passes.append(Pass(op, Work(bytes=2 * op.bytes), runs))
        if op.opcode == "ragged-dot" and op.array.bits < 32:
            self._scratch[op] = 4 * op.array.size
        (*copies, main), is_known = work.count(fused, DESIGNS[self._chip], self._sequences)
        self.passes += [Pass(op, one, runs, fused.ops) for one in copies]
        self.passes.append(Pass(op, main, runs, fused.ops, fused.outputs))
        if not is_known:
            self.unpriced[op.fields.text(28) or op.opcode] += runs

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


def project(
    stablehlo: str,
    chip: str,
    replicas: Sequence[int] = (),
    devices: int = 1,
    sequences: kernels.Sequences = (),
) -> Projection:
    """`replicas` has the device of each, and `devices` is the least that their slice has."""
    if chip not in DESIGNS:
        raise ValueError(f"chip must be one of {', '.join(DESIGNS)}, but is {chip!r}")
    module = hlo.parse(stablehlo)
    walk = _Walk(module, chip, transfers.Network(module, chip, replicas, devices), sequences)
    liveness = walk.region(module.entry, 1)
    copies = [
        Pass(op, Work(bytes=2 * op.bytes, kind="copies into another layout"), 1, op.users)
        for op in layouts.copied(module.entry)
    ]
    return Projection(chip, walk.passes + copies, liveness, dict(walk.unpriced))
