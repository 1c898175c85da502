"""How a script's step would fit a chip, by the TPU compiler's estimate."""

import contextlib
import importlib.util
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_tpu import _C, _estimate
from torch_tpu._estimate import Estimate, Launch
from torch_tpu._runtime import observers, slices, startup
from torch_tpu._tools.report import Report, Table
from torch_tpu_autoload.chips import CHIPS

_MOST_STEPS, _MOST_ROWS = 8, 10
_UNITS = {"B": 0, "K": 10, "M": 20, "G": 30, "T": 40}


class _Enough(BaseException):
    """Ends the script. Its own handlers do not catch this."""


class _Steps:
    """A step ends with an optimizer's, or where a model returns with gradients off."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.is_steady = False
        self._count = 0
        self._optimizers: list[Any] = []  # alive, so that the last update is computed

    def _end(self) -> None:
        launches, _ = _C.end_dry_step()
        same = [each[0] for each in launches] == [each[0] for each in self.launches]
        self._count += 1
        self.launches, self.is_steady = launches, same and self._count > 2
        if self.is_steady or self._count == _MOST_STEPS:
            raise _Enough

    def after_update(self, optimizer: Any, *_: Any) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        if optimizer is self._optimizers[0]:
            self._end()

    def after_model(self, _model: torch.nn.Module) -> None:
        if not (self._optimizers or torch.is_grad_enabled()):
            self._end()

    def finish(self) -> None:
        """For a script that ends first: what is pending, and any products that came before it."""
        if self.is_steady:
            return
        _C.launch_pending(_C.current_device())
        last, _ = _C.end_dry_step()
        every = {each[0]: each for each in [*self.launches, *last]}.values()
        products = [each for each in every if re.search("dot_general|convolution", each[0])]
        self.launches = products or list(every)


@contextlib.contextmanager
def _stopping_at_a_save() -> Iterator[None]:
    """Nothing is computed, so a checkpoint would hold zeros."""

    def stop(*_: Any, **__: Any) -> None:
        raise _Enough

    savers: list[tuple[Any, str]] = [(torch, "save")]
    if importlib.util.find_spec("safetensors"):
        savers.append((importlib.import_module("safetensors.torch"), "serialize_file"))
    with contextlib.ExitStack() as stack:
        for owner, name in savers:
            stack.enter_context(observers.replaced(owner, name, lambda _: stop))
        yield


def _record(script: Callable[[], object], chip: str) -> _Steps:
    steps = _Steps()
    startup.start()
    with (
        observers.watching(observers.Watch(in_programs=True, after_model=steps.after_model)),
        register_optimizer_step_post_hook(steps.after_update),
        _stopping_at_a_save(),
    ):
        _C.begin_dry_run(slices.topology_name(chip))
        try:
            try:
                alive = script()  # noqa: F841 (its tensors are still to be computed)
            except _Enough:
                steps.finish()
            else:
                steps.finish()
        finally:
            _C.end_dry_run()
    if not steps.launches:
        raise RuntimeError("The script ran nothing on the tpu device")
    return steps


def _site(op_name: str) -> tuple[str, str]:
    """The line and the module that an instruction's name gives."""
    for site in observers.sites[1:]:
        if op_name.startswith(site.label) and " | " not in op_name[len(site.label) :].split(";")[0]:
            return site.place, site.module or "(outside the model)"
    return "(the compiler's own)", "(the compiler's own)"


def _emulated(text: str) -> Counter[tuple[str, str]]:
    """The elements of 64-bit results, by line and type."""
    names = dict(re.findall(r'^#loc(\d+) = loc\("(.*)"\)', text, re.MULTILINE))
    found: Counter[tuple[str, str]] = Counter()
    results = r"-> \(tensor<((?:\d+x)+)(f64|u?i64|complex<f64>)>\) loc\(#loc(\d+)\)"
    for sizes, dtype, number in re.findall(results, text):
        found[_site(names[number])[0], dtype] += math.prod(map(int, sizes.split("x")[:-1]))
    return found


def _needed_bytes(refusal: str) -> int | None:
    found = re.search(r"(?:Used|required|requirement|allocate)\D*([\d.]+)([BKMGT])", refusal)
    return int(float(found[1]) * 2 ** _UNITS[found[2]]) if found else None


class Fit(Report):
    """Runs `script` once for each chip, up to its first steady step, without executing anything."""

    title = "torch_tpu estimate"

    def __init__(self, script: Callable[[], object], chips: Sequence[str]) -> None:
        self._verdicts: list[dict[str, Any]] = []
        self._details: dict[str, Table] = {}
        self._steady = True
        for chip in chips:
            steps = _record(script, chip)
            self._steady &= steps.is_steady
            try:
                estimate = _estimate.price(steps.launches, [], chip)
            except torch.OutOfMemoryError as error:
                needed = _needed_bytes(str(error))
                if needed is None:
                    raise
                self._verdicts.append(self._verdict(chip, needed, None))
            else:
                self._verdicts.append(self._verdict(chip, estimate.peak_bytes, estimate))
                self._details |= self._breakdown(estimate)

    @staticmethod
    def _verdict(chip: str, peak: int, estimate: Estimate | None) -> dict[str, Any]:
        limits = CHIPS[chip]
        memory = limits.memory_gib << 30
        roofline = estimate and max(
            estimate.flops / limits.bfloat16_flops, estimate.bytes_accessed / limits.bytes_a_second
        )
        return {
            "chip": chip,
            "fits": estimate is not None and peak <= memory,
            "peak_bytes": peak,
            "memory_bytes": memory,
            "excess_bytes": max(peak - memory, 0),
            "flops": estimate and estimate.flops,
            "estimated_seconds": estimate and estimate.seconds,
            "roofline_seconds": roofline,
        }

    @staticmethod
    def _breakdown(estimate: Estimate) -> dict[str, Table]:
        cycles: tuple[Counter[str], Counter[str]] = Counter(), Counter()
        emulated: Counter[tuple[str, str]] = Counter()
        arrays: Counter[tuple[int, int, str, str]] = Counter()
        for program in estimate.programs:
            emulated += _emulated(program.stablehlo)
            sites = {name: _site(name) for name in {each.name for each in program.instructions}}
            for each in program.instructions:
                for counter, key in zip(cycles, sites[each.name], strict=True):
                    counter[key] += each.cycles
                for array in each.arrays:
                    line = "(an argument)" if each.is_argument else sites[each.name][0]
                    arrays[array.padded_bytes, array.bytes, array.type, line] += 1

        def shares(column: str, counter: Counter[str]) -> list[dict[str, Any]]:
            return [{column: key, "cycles": n} for key, n in counter.most_common(_MOST_ROWS) if n]

        held: list[dict[str, Any]] = [
            {
                "line": line,
                "type": kind,
                "count": n,
                "each_bytes": padded,
                "padding_bytes": padded - size,
            }
            for (padded, size, kind, line), n in sorted(arrays.items(), reverse=True)
        ]
        wasteful = [
            row for row in held if row["padding_bytes"] >= max(row["each_bytes"] / 4, 1 << 14)
        ]
        wasteful.sort(key=lambda row: -row["padding_bytes"] * row["count"])
        wide = [
            {"line": line, "type": dtype, "elements": n}
            for (line, dtype), n in emulated.most_common(_MOST_ROWS)
            if n >= 1024
        ]
        unpriced = [
            {"kind": kind, "times": n} for kind, n in Counter(estimate.unpriced).most_common()
        ]
        tables = {
            "modules": ("estimated cycles by module", shares("module", cycles[1]), "cycles"),
            "lines": ("estimated cycles by line", shares("line", cycles[0]), "cycles"),
            "largest": ("the largest tensors", held[:_MOST_ROWS], "each_bytes"),
            "padding": ("padding to tiles", wasteful[:_MOST_ROWS], "padding_bytes"),
            "emulated": ("types that the chip emulates", wide, "elements"),
            "unpriced": ("instructions that the compiler gives no cycles", unpriced, ""),
        }
        return {
            f"{estimate.chip}_{name}": Table(f"{estimate.chip}: {title}", rows, charted)
            for name, (title, rows, charted) in tables.items()
        }

    def summary(self) -> str:
        step = "one steady step" if self._steady else "the last step, since no step repeated"
        return f"The TPU compiler's estimates for {step}. None of this is a measurement on a chip."

    def tables(self) -> dict[str, Table]:
        return {"chips": Table("Whether it fits", self._verdicts, "peak_bytes")} | self._details
