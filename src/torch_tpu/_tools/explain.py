"""Why a run is slow, by the user's own lines."""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import torch

from torch_tpu import _C
from torch_tpu._runtime import observers
from torch_tpu._runtime.observers import Site
from torch_tpu._tools.report import Report, Table

_PRODUCTS = {f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm")}
_VIEWS = {"aten::as_strided", "aten::copy_"}
_LANES, _MOST_PADDING, _FEWEST_READS = 128, 1.3, 8
_REMEDIES = {
    "padded": "Later sizes share padded programs. To compile only once, give batches one shape.",
    "shape": "Give it one shape: pad it, or use drop_last=True.",
    "setting": "Keep it fixed, or pass a tensor where the op takes one.",
    "ops": "Run the same ops each time: use torch.where, not a Python branch or a growing list.",
    "long": "Use nn.RNN, nn.LSTM or torch's scan, which are loops in one program.",
    "host sync": "Keep the values on the device, and read them once, after the loop.",
    "fallback": "Use another op, or take it out of the loop. The docs list the ops that do this.",
}


@dataclass
class Finding:
    kind: str
    line: str
    what: str
    remedy: str
    times: int = 0
    seconds: float = 0.0


def _shapes(before: str, after: str) -> str:
    same_dtype = before.partition("[")[0] == after.partition("[")[0]
    start = before.index("[") if same_dtype else 0
    return f"from {before[start:]} to {after[start:]}"


def _change(before: list[_C.Op], after: list[_C.Op]) -> tuple[Site, str, str] | None:
    """The first op that differs, how, and which remedy applies."""
    pairs = list(zip(before, after, strict=False))
    for old, new in sorted(pairs, key=lambda pair: pair[0].name == pair[1].name in _VIEWS):
        site = observers.sites[new.site]
        if old.name != new.name or len(old.operands) != len(new.operands):
            return site, f"{new.name} at {site.place} stands where {old.name} did", "ops"
        for index, (was, now) in enumerate(zip(old.operands, new.operands, strict=True)):
            if was != now:
                return site, f"input {index} of {site.place} went {_shapes(was, now)}", "shape"
        if old.constants != new.constants:
            how = f"went from ({old.constants}) to ({new.constants})"
            return site, f"the settings of {new.name} at {site.place} {how}", "setting"
    if len(before) == len(after):
        return None
    site = observers.sites[max(before, after, key=len)[len(pairs)].site]
    return site, f"the program went from {len(before)} ops to {len(after)}, at {site.place}", "ops"


def _variation(before: list[_C.Op], after: list[_C.Op]) -> str:
    """The line whose number of calls differs most, or else the first difference."""
    was, now = (
        Counter((op.name, observers.sites[op.site].place) for op in ops if op.name not in _VIEWS)
        for ops in (before, after)
    )
    if was == now:
        change = _change(before, after)
        return change[1] if change else "its ops take their operands from different places"
    name, place = call = max(was | now, key=lambda each: abs(was[each] - now[each]))
    return f"{name} at {place} ran {was[call]} time(s) in one step, and {now[call]} in the next"


class Explanation(Report):
    """`findings` has the problems, the costliest first."""

    title = "torch_tpu explain"

    def __init__(self) -> None:
        self.seconds = 0.0
        self._found: dict[tuple[str, str, str], Finding] = {}
        self._reads: dict[str, Finding] = {}
        self._last_by_hash: dict[int, list[_C.Op]] = {}
        self._compiled_at: dict[str, list[list[_C.Op]]] = {}
        self._in_parts_at: dict[str, list[_C.Op]] = {}
        self._kernels: Counter[tuple[str, str, str]] = Counter()
        self._counts: Counter[str] = Counter()
        self._time: dict[str, float] = {}
        self._passes: Counter[object] = Counter()
        self._recent: list[tuple[int, int]] = []

    def _note(self, finding: Finding, seconds: float, key: str = "") -> None:
        finding = self._found.setdefault((finding.kind, finding.line, key), finding)
        finding.times += 1
        finding.seconds += seconds

    def _own_seconds(self, event: _C.Event) -> float:
        """Less the events inside it, which have come before."""
        inner = 0
        while self._recent and self._recent[-1][0] >= event.start:
            start, end = self._recent.pop()
            inner += end - start
        self._recent = [*self._recent[-255:], (event.start, event.end)]
        return max(event.end - event.start - inner, 0) / 1e9

    def _listen(self, event: _C.Event, site: Site) -> None:
        seconds = self._own_seconds(event)
        self._counts[event.kind] += 1
        self._time[event.kind] = self._time.get(event.kind, 0) + seconds
        if event.kind == "compile" and not event.is_part:
            self._compiled(event, site, seconds)
        elif event.kind == "launch":
            if event.is_changing or event.is_too_long:
                self._launched_in_parts(event, site, seconds)
            self._passes["backward"] += event.training
            if ops := event.ops:
                self._last_by_hash.setdefault(event.shapeless_hash, ops)
                self._check_tiles(ops)
            for choice, calls in event.kernels:
                key = choice.op, choice.kind, choice.obstacle
                self._kernels[key] = max(self._kernels[key], calls)
        elif event.kind == "fallback":
            what = f"{event.name} runs on the CPU"
            self._note(Finding("fallback", site.place, what, _REMEDIES["fallback"]), seconds, what)
        elif event.kind == "wait":
            read = Finding("host sync", site.place, event.name, _REMEDIES["host sync"])
            read = self._reads.setdefault(site.place, read)
            read.times += 1
            read.seconds += seconds

    def _compiled(self, event: _C.Event, site: Site, seconds: float) -> None:
        ops, earlier = event.ops, self._compiled_at.setdefault(site.place, [])
        # The first steps of a loop may each differ for a good reason.
        before = self._last_by_hash.get(
            event.shapeless_hash, earlier[-1] if len(earlier) > 2 else None
        )
        self._last_by_hash[event.shapeless_hash] = ops
        earlier[:] = [*earlier[-2:], ops]
        if before is not None and (change := _change(before, ops)):
            where, what, cause = change
            remedy = _REMEDIES["padded" if event.padded else cause]
            self._note(Finding("recompile", where.place, what, remedy), seconds, what)

    def _launched_in_parts(self, event: _C.Event, site: Site, seconds: float) -> None:
        ops = event.ops
        if event.is_too_long:
            what = f"{event.name} would take too long to compile, and is launched in parts"
            self._note(Finding("long program", site.place, what, _REMEDIES["long"]), seconds)
            return
        before = self._in_parts_at.get(site.place) or self._compiled_at.get(site.place, [[]])[-1]
        self._in_parts_at[site.place] = ops or before
        what = "this loop never settles, so its steps are launched in parts"
        if before and ops:
            what += f": {_variation(before, ops)}"
        self._note(Finding("changing program", site.place, what, _REMEDIES["ops"]), seconds)

    def _check_tiles(self, ops: list[_C.Op]) -> None:
        seen = {size for kind, _, size in self._found if kind == "tile padding"}
        for op in (op for op in ops if op.name in _PRODUCTS):
            for size in json.loads("[" + op.operands[-1].partition("[")[2])[-2:]:
                padded = -(-size // _LANES) * _LANES
                if size > _LANES and padded >= _MOST_PADDING * size and str(size) not in seen:
                    seen.add(str(size))
                    what = f"{op.name} has a dimension of {size}, which a TPU pads to {padded}"
                    remedy = f"Use {padded - _LANES} or {padded}."
                    line = observers.sites[op.site].place
                    self._note(Finding("tile padding", line, what, remedy), 0, str(size))

    @property
    def findings(self) -> list[Finding]:
        found = list(self._found.values())
        steps = max([1, *self._passes.values()])
        fallbacks = {each.line for each in found if each.kind == "fallback"}
        for read in self._reads.values():
            if read.times >= max(_FEWEST_READS, 1.5 * steps) and read.line not in fallbacks:
                what = f"the host waits for the device {read.times} times in {steps} step(s)"
                found.append(replace(read, what=what))
        return sorted(found, key=lambda each: -each.seconds)

    def summary(self) -> str:
        return (
            f"{len(self.findings)} problem(s) in {self.seconds:.1f} s. "
            "Times are the host's, and watching slows each op."
        )

    def tables(self) -> dict[str, Table]:
        reads = sorted(self._reads.values(), key=lambda each: -each.seconds)
        syncs = [{"line": x.line, "times": x.times, "seconds": x.seconds} for x in reads]
        spent = [
            {"kind": kind, "times": self._counts[kind], "seconds": seconds}
            for kind, seconds in sorted(self._time.items(), key=lambda entry: -entry[1])
        ]
        kernels = [
            {"op": op, "calls": calls, "kernel": kind, "used": f"no: {why}" if why else "yes"}
            for (op, kind, why), calls in self._kernels.items()
        ]
        return {
            "findings": Table(
                "Problems, by time lost", list(map(asdict, self.findings)), "seconds"
            ),
            "time": Table("Where the host waited", spent, "seconds"),
            "syncs": Table("Every host sync", syncs, "seconds"),
            "kernels": Table("Kernels, by their calls in one program", kernels, "calls"),
        }


@contextlib.contextmanager
def explain() -> Iterator[Explanation]:
    """Watches a block for recompiles, host syncs, fallbacks and kernels. Print or `save` it."""
    found, start = Explanation(), time.perf_counter()

    def count_pass(model: torch.nn.Module) -> None:
        found._passes[id(model)] += 1

    try:
        with observers.watching(observers.Watch(found._listen, after_model=count_pass)):
            yield found
    finally:
        found.seconds = time.perf_counter() - start
        _C.take_finished_runs()
