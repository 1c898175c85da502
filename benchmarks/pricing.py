"""Prices each runner's step with the TPU compiler, at the sizes that fill a chip."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks import runners, workloads
from benchmarks.remote import Remote, RunnerError
from benchmarks.runners import OURS, OURS_AS_IT_COMES

CHIPS = ("v5e", "v6e")
FIGURES = (
    "cycles",
    "seconds",
    "peak_bytes",
    "compile_seconds",
    "flops",
    "bytes_accessed",
    "unpriced",
)


@dataclass
class Price:
    """The compiler's estimate for one runner's step on one chip."""

    workload: str
    dtype: str
    chip: str
    runner: str
    cycles: int | None = None
    ours_ratio: float | None = None  # our cycles over this peer's, at equal precision
    ours_ratio_defaults: float | None = None  # and with each at its own default
    seconds: float | None = None
    peak_bytes: int | None = None
    compile_seconds: float | None = None
    flops: float | None = None
    bytes_accessed: float | None = None
    unpriced: dict[str, int] = field(default_factory=dict)
    error: str | None = None


def export(workload: str, dtype: str, peer: str, folder: Path) -> Path:
    """Saves a peer's StableHLO for one step, which is traced and never run."""
    with closing(Remote(peer)) as worker:
        worker.call("load", peer)
        text = worker.call("stablehlo", workload, dtype)
    path = folder / f"{workload}-{dtype}-{peer}.mlir"
    path.write_text(text)
    return path


def _figures(
    texts: list[str], chip: str, folder: Path, estimate: Callable[[], Any]
) -> dict[str, Any]:
    """Programs seldom change, take minutes to compile, and are always priced the same."""
    key = hashlib.sha256(" ".join([version("libtpu"), chip, *texts]).encode()).hexdigest()
    saved = folder / "priced" / f"{key}.json"
    if not saved.exists():
        result = estimate()
        saved.parent.mkdir(exist_ok=True)
        saved.write_text(json.dumps({name: getattr(result, name) for name in FIGURES}))
    return dict(json.loads(saved.read_text()))


def _our_figures(row: Price, folder: Path) -> dict[str, Any]:
    import torch_tpu
    from torch_tpu._estimate import record

    runner = runners.load(OURS)(workloads.build(row.workload, row.dtype, fill_chip=True))
    tpu = torch.tpu  # type: ignore[attr-defined]
    step = partial(runner.step, 0)
    with tpu.precision(tpu.Precision.DEFAULT) if row.runner == OURS else nullcontext():
        texts = [text for text, *_ in record(step, row.chip)[0]]
        for index, text in enumerate(texts):
            (
                folder / f"{row.workload}-{row.dtype}-{row.runner}-{row.chip}-{index}.mlir"
            ).write_text(text)
        return _figures(texts, row.chip, folder, lambda: torch_tpu.estimate(step, row.chip))


def _peer_figures(program: Path, chip: str) -> dict[str, Any]:
    import torch_tpu

    text = program.read_text()
    return _figures([text], chip, program.parent, lambda: torch_tpu.estimate_program(text, chip))


def _price(row: Price, program: Path | None, folder: Path) -> Price:
    try:
        figures = _peer_figures(program, row.chip) if program else _our_figures(row, folder)
    except RuntimeError as error:  # a refusal by the compiler is a result, and the rest go on
        return replace(row, error=f"{type(error).__name__}: {error}".splitlines()[0])
    return replace(row, **figures)


def _prices(
    workload: str, dtype: str, runner: str, chips: list[str], folder: Path
) -> Iterator[Price]:
    try:
        program = (
            None if runner in (OURS, OURS_AS_IT_COMES) else export(workload, dtype, runner, folder)
        )
    except RunnerError as error:
        yield from (Price(workload, dtype, chip, runner, error=str(error)) for chip in chips)
        return
    for chip in chips:
        yield _price(Price(workload, dtype, chip, runner), program, folder)


def measure(
    workload: str, dtype: str, names: list[str], chips: list[str], folder: Path
) -> list[Price]:
    rows = [row for name in names for row in _prices(workload, dtype, name, chips, folder)]
    cycles = {(row.chip, row.runner): row.cycles for row in rows}
    for row in rows:
        if row.runner in runners.XLA_PEERS and row.cycles:
            if ours := cycles.get((row.chip, OURS)):
                row.ours_ratio = ours / row.cycles
            if ours := cycles.get((row.chip, OURS_AS_IT_COMES)):
                row.ours_ratio_defaults = ours / row.cycles
    return sorted(rows, key=lambda row: row.chip)
