"""Memory statistics. docs/usage.md says what they count on a device that defers its work."""

from typing import Any

import torch

from torch_tpu._runtime import startup
from torch_tpu.tpu._devices import Device, index_of


def _started(device: Device) -> int:
    startup.start()
    return index_of(device)


def memory_stats(device: Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(_started(device))


def memory_allocated(device: Device = None) -> int:
    """The bytes of the tensors that exist, whether or not they have been computed."""
    return torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: Device = None) -> int:
    return torch.accelerator.max_memory_allocated(index_of(device))


def memory_reserved(device: Device = None) -> int:
    """The same, or what the plugin says is in use if that is more."""
    return torch.accelerator.memory_reserved(index_of(device))


def max_memory_reserved(device: Device = None) -> int:
    """It also covers each program that has run, with the temporaries that its compiler counted."""
    return torch.accelerator.max_memory_reserved(index_of(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(_started(device))


reset_max_memory_allocated = reset_peak_memory_stats


def reset_accumulated_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(_started(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and the total bytes."""
    return torch.accelerator.get_memory_info(_started(device))


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """A table for printing. It has no parts for `abbreviated` to leave out."""
    stats = memory_stats(device)
    lines = [f"{f'tpu:{index_of(device)}':<16}{'current':>18}{'peak':>18}"]
    for title, key in [
        ("Allocated bytes", "allocated_bytes"),
        ("Reserved bytes", "reserved_bytes"),
        ("Allocations", "allocation"),
    ]:
        current, peak = (stats[f"{key}.all.{moment}"] for moment in ("current", "peak"))
        lines.append(f"{title:<16}{current:>18,}{peak:>18,}")
    return "\n".join(lines)


def empty_cache() -> None:
    """Nothing to do: torch_tpu keeps no freed memory, and the plugin manages its own pool."""
