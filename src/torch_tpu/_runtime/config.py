"""Every environment variable of torch_tpu. They are read when the device is first used."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from torch_tpu_autoload.chips import CHIPS

_MOST_DEVICES = 127  # PyTorch's device index is a signed byte
_MOST_SECONDS = 1_000_000


@dataclass(frozen=True)
class Settings:
    platform: str
    cpu_devices: int
    target: str
    cache_dir: str
    dump_dir: str
    dump_hlo: bool
    forbid_fallback: bool
    launch_blocking: bool
    quick_compiles: bool
    kernels: str
    #: The seconds for which starting the plugin waits for other processes.
    timeout: float
    #: From torchrun. Outside a job there are no ranks.
    local_rank: int = 0
    local_ranks: int = 0


def _choice(name: str, choices: list[str], default: str) -> str:
    value = os.environ.get(name) or default
    if value != default and value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, but is {value!r}")
    return value


def _cpu_devices() -> int:
    value = os.environ.get("TORCH_TPU_CPU_DEVICES") or "1"
    if not (value.isdecimal() and 1 <= int(value) <= _MOST_DEVICES):
        raise ValueError(
            f"TORCH_TPU_CPU_DEVICES must be a number from 1 to {_MOST_DEVICES}, but is {value!r}"
        )
    return int(value)


def _timeout() -> float:
    value = os.environ.get("TORCH_TPU_TIMEOUT") or "600"
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _MOST_SECONDS:
        raise ValueError(
            f"TORCH_TPU_TIMEOUT must be a number of seconds, above 0 and at most {_MOST_SECONDS}, "
            f"but is {value!r}"
        )
    return seconds


def _local_ranks() -> tuple[int, int]:
    rank, ranks = (os.environ.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    if not (rank.isdecimal() and ranks):
        return 0, 0
    if not (ranks.isdecimal() and int(rank) < int(ranks) <= _MOST_DEVICES):
        raise ValueError(
            f"LOCAL_WORLD_SIZE must be above LOCAL_RANK ({rank}) and at most {_MOST_DEVICES}, "
            f"but is {ranks!r}"
        )
    return int(rank), int(ranks)


def _folder(name: str, default: str = "") -> str:
    """An absolute path, which a later change of directory leaves alone; or empty."""
    value = os.environ.get(name, default)
    return value and os.path.abspath(os.path.expanduser(value))


def read() -> Settings:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    local_rank, local_ranks = _local_ranks()
    return Settings(
        local_rank=local_rank,
        local_ranks=local_ranks,
        platform=os.environ.get("TORCH_TPU_PLATFORM", ""),
        cpu_devices=_cpu_devices(),
        timeout=_timeout(),
        target=_choice("TORCH_TPU_TARGET", list(CHIPS), ""),
        cache_dir=_folder("TORCH_TPU_CACHE_DIR", str(caches / "torch_tpu")),
        dump_dir=_folder("TORCH_TPU_DUMP_DIR"),
        dump_hlo=_choice("TORCH_TPU_DUMP_HLO", ["0", "1"], "0") == "1",
        forbid_fallback=_choice("TORCH_TPU_FALLBACK", ["warn", "error"], "warn") == "error",
        kernels=_choice("TORCH_TPU_KERNELS", ["auto", "off", "interpret"], "auto"),
        quick_compiles=_choice("TORCH_TPU_QUICK_COMPILES", ["0", "1"], "1") == "1",
        launch_blocking=_choice("TORCH_TPU_LAUNCH_BLOCKING", ["0", "1"], "0") == "1",
    )
