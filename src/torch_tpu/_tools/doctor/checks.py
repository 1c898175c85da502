"""The list of checks. Run as a module, it makes the named one and writes its outcome to a file."""

import faulthandler
import json
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch_tpu._tools.doctor import (
    accuracy,
    forms,
    installation,
    kernels,
    memory,
    models,
    processes,
    ranks,
    timing,
)

_REPORT = "Run it under torch_tpu.check() to find the op, and report it with this output."
_ATTACH = "Report it, with the file that this run writes."


class Check(NamedTuple):
    #: Gives what it found, or raises.
    run: Callable[[], str]
    remedy: str


class Outcome(NamedTuple):
    passed: bool
    text: str


QUICK = {
    "versions": Check(installation.versions, "Reinstall torch_tpu."),
    "patches": Check(installation.patches, "Install a version that torch_tpu supports."),
    "chips": Check(installation.chips, "Check that /sys/bus/pci can be read."),
    "plugin": Check(
        installation.plugin,
        "Mend the setting that it names. On a TPU, stop any other process that has the chip.",
    ),
    "cache": Check(
        installation.cache, "Run `python -m torch_tpu cache clear`, or set TORCH_TPU_CACHE_DIR."
    ),
    "training": Check(models.training, _REPORT),
}
FULL = QUICK | {
    "round trips": Check(memory.round_trips, _ATTACH),
    "unconfirmed forms": Check(forms.unconfirmed, _ATTACH),
    "convolutions": Check(models.convolutions, _REPORT),
    "views and indexing": Check(models.views, _REPORT),
    "changing sizes": Check(models.changing_sizes, _REPORT),
    "bfloat16": Check(models.bfloat16, _REPORT),
    "torch.compile": Check(models.compiled, _REPORT),
    "random numbers": Check(accuracy.random_numbers, _ATTACH),
    "a bad index": Check(models.bad_index, _ATTACH),
    "accuracy": Check(accuracy.table, _ATTACH),
    "donation": Check(memory.donation, _ATTACH),
    "many arguments": Check(memory.many_arguments, _ATTACH),
    "out of memory": Check(memory.exhaustion, _ATTACH),
    "warm start": Check(processes.warm_start, _ATTACH),
    "workers and signals": Check(processes.workers_and_signals, _ATTACH),
    "collectives": Check(ranks.collectives, _ATTACH),
    "kernels": Check(kernels.times, _ATTACH),
    "times": Check(timing.times, _ATTACH),
}


def attempt(name: str, verbose: bool = False) -> Outcome:
    try:
        return Outcome(True, FULL[name].run())
    except Exception as error:
        if verbose:
            traceback.print_exc()
        return Outcome(False, str(error) or type(error).__name__)


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # sent at the timeout, to show where it is stuck
    Path(sys.argv[2]).write_text(json.dumps(attempt(sys.argv[1], verbose=True)))
