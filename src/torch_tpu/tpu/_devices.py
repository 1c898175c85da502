"""Choosing, describing and waiting for devices."""

from dataclasses import dataclass
from typing import Any

import torch

from torch_tpu import _C
from torch_tpu._runtime import config, plugins, startup

Device = torch.device | str | int | None


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    #: What runs the programs: "tpu", "cpu" or "cuda".
    platform: str
    total_memory: int


def device_count() -> int:
    """The number of devices, or 0 if the plugin is missing. It does not start the plugin."""
    if _C.started():
        return _C.device_count()
    try:
        settings = config.read()
        plugins.find_plugin(settings)
    except (RuntimeError, ValueError):
        return 0
    return plugins.expected_devices(settings)


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    return _C.current_device()


def index_of(device: Device) -> int:
    if device is not None and not isinstance(device, int):
        parsed = torch.device(device)
        if parsed.type != "tpu":
            raise ValueError(f"Expected a tpu device, but got: {device}")
        device = parsed.index
    if device is None:
        return current_device()
    if not 0 <= device < max(device_count(), 1):
        raise RuntimeError(
            f"Invalid device tpu:{device}: this process has {device_count()} tpu device(s), "
            "numbered from 0"
        )
    return device


def set_device(device: Device) -> None:
    startup.count_devices()
    _C.set_device(index_of(device))


class device:
    """Makes a device the current one for a block. A negative index changes nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = device if isinstance(device, int) and device < 0 else index_of(device)
        self._previous = 0

    def __enter__(self) -> None:
        self._previous = current_device()
        if self.idx >= 0:
            set_device(self.idx)

    def __exit__(self, *_: object) -> None:
        _C.set_device(self._previous)


class device_of(device):
    """The same for a tensor's device. A tensor elsewhere changes nothing."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.device if tensor.device.type == "tpu" else -1)


def can_device_access_peer(device: Device, peer_device: Device) -> bool:
    """Whether a copy between the two avoids the host. Devices of one plugin always allow that."""
    return index_of(device) != index_of(peer_device)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_device_properties(device: Device = None) -> DeviceProperties:
    startup.start()
    index = index_of(device)
    return DeviceProperties(_C.device_kind(index), _C.platform(), _C.device_memory(index))


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def synchronize(device: Device = None) -> None:
    """Runs the pending work of every thread, waits for it, and raises any error that it found."""
    startup.start()
    _C.synchronize(index_of(device))


def wait_for_compiles() -> None:
    """Runs all pending work, and waits until each program that has run twice has its final code."""
    startup.start()
    for index in range(_C.device_count()):
        _C.synchronize(index)
    _C.await_background_compiles()


def stats() -> dict[str, Any]:
    """Counts of compiles, launches, host syncs and CPU fallbacks; docs/usage.md lists the keys."""
    return _C.stats()


def reset_stats() -> None:
    _C.reset_stats()


def pending_program(tensor: torch.Tensor) -> str:
    """The StableHLO that would compute the tensor's storage, or "" if it has been launched."""
    if tensor.device.type != "tpu":
        raise ValueError(f"Expected a tensor on a tpu device, but got one on {tensor.device}")
    return _C.pending_program(tensor)
