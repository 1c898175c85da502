"""From a step's launches to its estimate."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from torch_tpu._chip_model import Projection, batches, errors, hlo, project
from torch_tpu._chip_model.kernels import Sequences
from torch_tpu._estimate import libtpu
from torch_tpu._estimate.progress import Progress
from torch_tpu._estimate.recording import Step
from torch_tpu._estimate.results import Array, Compiled, Estimate, Instruction, Program
from torch_tpu_autoload.chips import CHIPS


@dataclass(frozen=True)
class Size:
    """Of one step, as far as the user has said."""

    batch: int | None = None
    tokens: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("batch size", self.batch), ("number of tokens", self.tokens)):
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"the {name} must be a positive integer, but is {value!r}")


UNKNOWN_SIZE = Size()


def _summed(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total)


def arrays_of(ops: Iterable[hlo.Op]) -> list[Array]:
    return [
        Array(f"{each.dtype}{list(each.shape)}", each.size * each.bits // 8, each.padded_bytes)
        for op in ops
        for each in op.arrays
    ]


def _program(text: str, projection: Projection, compiled: Compiled | None) -> Program:
    clock = CHIPS[projection.chip].clock_hz
    arguments = [Instruction(op.name, 0, arrays_of([op]), True) for op in projection.arguments]
    passes = [
        Instruction(each.op.name, round(projection.seconds_of(each) * clock), arrays_of(each.made))
        for each in projection.passes
    ]
    return Program(
        stablehlo=text,
        cycles=(compiled and compiled.cycles) or round(projection.seconds * clock),
        peak_bytes=compiled.peak_bytes if compiled else projection.peak_bytes,
        flops=projection.flops,
        bytes_accessed=projection.bytes_accessed,
        unpriced=projection.unpriced,
        compile_seconds=compiled.compile_seconds if compiled else 0.0,
        instructions=arguments + passes,
        seconds=projection.seconds,
        libtpu=compiled,
        communication_seconds=projection.communication.seconds,
        exposed_communication_seconds=projection.communication.exposed_seconds,
        communication_bytes=projection.communication.bytes,
    )


def compile_all(step: Step, chip: str, progress: Progress) -> dict[str, Compiled]:
    distinct = {each.text: each for each in step.launches}
    compiled = {}
    for number, (text, launch) in enumerate(distinct.items(), start=1):
        progress.task = f"libtpu is compiling program {number} of {len(distinct)} for {chip}"
        compiled[text] = libtpu.compile_for(chip, text, launch.arguments, launch.replicas)
    return compiled


def _peak(step: Step, own: Iterable[int]) -> int:
    launches = zip(own, step.launches, strict=True)
    return max((peak + launch.other_bytes for peak, launch in launches), default=0)


def total_of(step: Step, compiled: Mapping[str, Compiled]) -> Compiled:
    parts = [compiled[each.text] for each in step.launches]
    return Compiled(
        cycles=sum(each.cycles for each in parts),
        peak_bytes=_peak(step, (each.peak_bytes for each in parts)),
        flops=sum(each.flops for each in parts),
        bytes_accessed=sum(each.bytes_accessed for each in parts),
        unpriced=_summed(each.unpriced for each in parts),
        compile_seconds=sum(each.compile_seconds for each in compiled.values()),
    )


class Pricing:
    """A step on the model of a chip."""

    def __init__(
        self, step: Step, chip: str, progress: Progress, devices: int = 1, sequences: Sequences = ()
    ) -> None:
        """`devices` is the least that the slice has."""
        self.step, self.chip, self.devices = step, chip, devices
        self._keys = [(each.text, tuple(each.replicas)) for each in step.launches]
        distinct = dict.fromkeys(self._keys)
        devices = max([devices, *(max(replicas, default=0) + 1 for _, replicas in distinct)])
        self._distinct: dict[tuple[str, tuple[int, ...]], Projection] = {}
        for number, (text, replicas) in enumerate(distinct, start=1):
            progress.task = f"pricing program {number} of {len(distinct)} for {chip}"
            self._distinct[text, replicas] = project(text, chip, replicas, devices, sequences)
        #: One for each launch.
        self.projections = [self._distinct[key] for key in self._keys]
        self.seconds = sum(each.seconds for each in self.projections)
        self.peak_bytes = _peak(step, (each.peak_bytes for each in self.projections))

    def _largest_batch(self, batch: int, weights: Collection[tuple[int, ...]]) -> int | None:
        memory = CHIPS[self.chip].memory_gib << 30
        limits = (
            batches.largest(projection.liveness, batch, weights, memory - launch.other_bytes)
            for projection, launch in zip(self.projections, self.step.launches, strict=True)
        )
        return min((each for each in limits if each is not None), default=None)

    def estimate(
        self,
        compiled: Mapping[str, Compiled] | None = None,
        size: Size = UNKNOWN_SIZE,
        weights: Collection[tuple[int, ...]] = (),
    ) -> Estimate:
        """`compiled` has libtpu's figures for each text, or none. `weights` has their shapes."""
        distinct = {
            key: _program(key[0], projection, compiled[key[0]] if compiled else None)
            for key, projection in self._distinct.items()
        }
        programs = [distinct[key] for key in self._keys]
        total = total_of(self.step, compiled) if compiled else None
        by_kind: dict[str, float] = {}
        for projection in self.projections:
            for kind, seconds in projection.seconds_by_kind.items():
                by_kind[kind] = by_kind.get(kind, 0) + seconds
        sources = dict.fromkeys(["cycles", "seconds", "peak_bytes", "flops"], "model")
        sources |= dict.fromkeys(["bytes_accessed", "unpriced", "largest_batch"], "model")
        if total:
            sources |= {"peak_bytes": "libtpu"} | ({"cycles": "libtpu"} if total.cycles else {})

        def each_second(count: int | None) -> float | None:
            return count / self.seconds if count and self.seconds else None

        return Estimate(
            chip=self.chip,
            cycles=(total and total.cycles) or sum(each.cycles for each in programs),
            seconds=self.seconds,
            peak_bytes=total.peak_bytes if total else self.peak_bytes,
            flops=sum(each.flops for each in programs),
            bytes_accessed=sum(each.bytes_accessed for each in programs),
            unpriced=_summed(each.unpriced for each in programs),
            compile_seconds=total.compile_seconds if total else 0.0,
            placeholders=[each.type for each in self.step.placeholders],
            programs=programs,
            placeholder_lines=[each.site.place for each in self.step.placeholders],
            sources=sources,
            seconds_by_kind=dict(sorted(by_kind.items(), key=lambda entry: -entry[1])),
            errors={kind: errors.measured(self.chip, kind) for kind in [*by_kind, errors.MEMORY]},
            libtpu=total,
            samples_per_second=each_second(size.batch),
            tokens_per_second=each_second(size.tokens),
            largest_batch=size.batch and self._largest_batch(size.batch, weights),
            communication_seconds=sum(each.communication_seconds for each in programs),
            exposed_communication_seconds=sum(x.exposed_communication_seconds for x in programs),
            communication_bytes=sum(each.communication_bytes for each in programs),
        )
