"""Streams and events. Work keeps its order on every stream, so a stream is only a name."""

from typing import Any, Self

import torch

from torch_tpu.tpu._devices import Device, index_of


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **identity: Any) -> Self:
        if not identity:
            identity = {"device": torch.device("tpu", index_of(device)), "priority": priority}
        return super().__new__(cls, **identity)


class _EventType(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Event) and value.device.type == "tpu"


class Event(torch.Event, metaclass=_EventType):
    """Recording one with `enable_timing` launches the work before it."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Any:
        if interprocess:
            raise NotImplementedError("A tpu event cannot be shared between processes")
        # `elapsed_time` refuses an instance of a subclass.
        return torch.Event("tpu", enable_timing=enable_timing, blocking=blocking)


def _stream(device: Device, default: bool) -> Stream:
    current = torch.accelerator.current_stream(index_of(device))
    return Stream(
        stream_id=0 if default else current.stream_id,
        device_index=current.device_index,
        device_type=current.device_type,
    )


def current_stream(device: Device = None) -> Stream:
    return _stream(device, default=False)


def default_stream(device: Device = None) -> Stream:
    return _stream(device, default=True)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


class StreamContext:
    """Makes a stream and its device the current ones for a block. None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._previous: list[Stream] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._previous = [current_stream(self.stream.device), current_stream()]
            set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        for previous in self._previous:
            set_stream(previous)


stream = StreamContext


def is_current_stream_capturing() -> bool:
    """There is nothing like a CUDA graph to capture: every step is one program already."""
    return False
