"""Tells a user whose library has quietly chosen the CPU on a machine with a chip."""

import atexit
import multiprocessing
import os
import sys

import torch_tpu_autoload
from torch_tpu import _C

_LAUNCHERS = ("torch.distributed.run", "multiprocessing.popen_spawn_posix")


def _may_have_another_role() -> bool:
    """A worker, a launcher of ranks, or one of this package's tools."""
    main = getattr(sys.modules.get("__main__"), "__spec__", None)
    return (
        multiprocessing.parent_process() is not None
        or any(name in sys.modules for name in (*_LAUNCHERS, "torch_tpu._estimate"))
        or (main is not None and main.name.startswith("torch_tpu"))
    )


def _say_if_idle(process: int) -> None:
    if os.getpid() != process or _C.has_launched() or hasattr(sys, "last_value"):
        return
    is_silenced = os.environ.get("TORCH_TPU_PLATFORM", "").strip().lower() == "cpu"
    if not is_silenced and not _may_have_another_role() and torch_tpu_autoload.count_chips():
        print(
            "torch_tpu: this machine has a TPU, but this process ran nothing on it. Give models "
            'and libraries device="tpu" (TORCH_TPU_PLATFORM=cpu silences this).',
            file=sys.stderr,
        )


def install() -> None:
    atexit.register(_say_if_idle, os.getpid())
