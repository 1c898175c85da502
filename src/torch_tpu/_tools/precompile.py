"""Fills the disk cache with a script's programs for a chip, on a machine that has none."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_tpu import _C
from torch_tpu._estimate.progress import Progress
from torch_tpu._runtime import config, plugins, process_group, slices, startup
from torch_tpu._tools.fit import job
from torch_tpu._tools.fit.job import ScriptError
from torch_tpu._tools.fit.script import Enough, stopping_at_a_save
from torch_tpu_autoload.chips import CHIPS

#: The script is ended after so many steps in a row have needed no new program.
QUIET_STEPS = 1000


@dataclass(frozen=True)
class Precompiled:
    compiled: int
    found: int
    steps: int
    #: Why the script did not run to its end, if it did not.
    stopped: str
    topology: str
    folder: str

    def __str__(self) -> str:
        ended = f"was stopped {self.stopped}" if self.stopped else "ran to its end"
        return (
            f"The script {ended}, after {self.steps} optimizer step(s). Its model was not "
            f"computed.\nCompiled {self.compiled} program(s) for {self.topology}, and "
            f"{self.found} were there already.\nCopy {self.folder} to the TPU's host, and name it "
            "in TORCH_TPU_CACHE_DIR there."
        )


class _Programs:
    """Gathers the programs that the script needs, until it seems to need no more."""

    def __init__(self, quiet_steps: int, progress: Progress) -> None:
        self.sources: dict[tuple[str, int, tuple[int, ...]], None] = {}
        self.steps = self._last_new = 0
        self.stopped = ""
        self._quiet_steps, self._progress = quiet_steps, progress

    def take(self) -> None:
        known = len(self.sources)
        for text, arguments, replicas in _C.take_planned_programs():
            self.sources[text, arguments, tuple(replicas)] = None
        if len(self.sources) > known:
            self._last_new = self.steps

    def after_step(self, *_: Any) -> None:
        self.steps += 1
        self._progress.task = f"recording step {self.steps + 1}"
        self.take()
        if self.steps - self._last_new >= self._quiet_steps:
            self.stopped = f"when {self._quiet_steps} steps had needed no new program"
            raise Enough

    def record(self, script: Callable[[], object], chip: str, chips: int | None) -> None:
        with contextlib.ExitStack() as stack:
            if chips:
                stack.enter_context(job.standing_in(chip, chips, may_be_alone=True))
            stack.enter_context(register_optimizer_step_post_hook(self.after_step))
            stack.enter_context(stopping_at_a_save(bool(chips)))
            startup.start()
            _C.begin_planning(slices.topology_name(chip))
            stack.callback(_C.end_dry_run)
            try:
                alive = script()  # noqa: F841 (its tensors are still to be computed)
                _C.finish(_C.current_device())
            except Enough:
                self.stopped = self.stopped or "at its first save"
                _C.launch_pending(_C.current_device())
            self.take()


def _topology(chip: str, chips: int) -> str:
    """Chips in a flat slice are also rented one at a time."""
    if chips == 1 and len(CHIPS[chip].slices[0]) == 2:
        return f"{CHIPS[chip].libtpu_names[0]}:1x1"
    return slices.topology_name(chip, chips * CHIPS[chip].devices)


def precompile(
    script: Callable[[], object],
    chip: str,
    chips: int | None = None,
    quiet_steps: int = QUIET_STEPS,
    device_ids: Sequence[int] = (),
) -> Precompiled:
    """With `chips`, the slice has that many, and a script that makes a job is its first rank.

    `device_ids` has that of each rank, for which a program with collectives is compiled.
    """
    ranks = (chips or 1) * CHIPS[chip].devices
    if device_ids and sorted(device_ids) != list(range(ranks)):
        raise ScriptError(f"--device-ids must name each of the ids 0 to {ranks - 1} once")
    folder = config.read().cache_dir
    if not folder:
        raise ScriptError("TORCH_TPU_CACHE_DIR is empty, so there is no cache to fill")
    topology = _topology(chip, chips or 1)
    with plugins.loading_libtpu():
        pass  # without libtpu, the script need not run
    with Progress("precompile") as progress:
        programs = _Programs(quiet_steps, progress)
        with mock.patch.dict(process_group.STAND_IN_IDS, enumerate(device_ids)):
            programs.record(script, chip, chips)
        total, compiled = len(programs.sources), 0
        if not total:
            raise ScriptError("The script ran nothing on the tpu device")
        flags = slices.default_flags(os.environ)
        with plugins.loading_libtpu() as libtpu, mock.patch.dict(os.environ, flags):
            for number, source in enumerate(programs.sources, start=1):
                progress.task = f"libtpu is compiling program {number} of {total}"
                compiled += _C.precompile(libtpu, topology, folder, *source)
    return Precompiled(
        compiled, total - compiled, programs.steps, programs.stopped, topology, folder
    )
