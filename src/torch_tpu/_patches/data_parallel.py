"""The three copies that `nn.DataParallel` needs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tpu._patches.registry import Function


def _device(index: int | str | torch.device | None) -> torch.device:
    if isinstance(index, int):
        return torch.device("cpu") if index == -1 else torch.device("tpu", index)
    return torch.device(index or "tpu")


def scatter(
    tensor: torch.Tensor,
    devices: Sequence[int],
    chunk_sizes: list[int] | None = None,
    dim: int = 0,
    streams: object = None,
) -> tuple[torch.Tensor, ...]:
    chunks = tensor.split(chunk_sizes, dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    # A batch may have fewer rows than there are devices.
    return tuple(chunk.to(_device(index)) for chunk, index in zip(chunks, devices, strict=False))


def gather(
    tensors: Sequence[torch.Tensor], dim: int = 0, destination: int | None = None
) -> torch.Tensor:
    return torch.cat([tensor.to(_device(destination)) for tensor in tensors], dim)


def broadcast_coalesced(
    tensors: Sequence[torch.Tensor], devices: Sequence[int], buffer_size: int = 0
) -> list[list[torch.Tensor]]:
    return [[tensor.to(_device(index)) for tensor in tensors] for index in devices]


COPIES: list[Function] = [scatter, gather, broadcast_coalesced]


def on_tpus(ours: Function) -> Callable[[Function], Function]:
    """These take devices by index, and `nn.DataParallel` has chosen their type in the same way."""

    def wrap(theirs: Function) -> Function:
        def copy_on_either(*args: Any, **kwargs: Any) -> Any:
            copy = ours if torch._utils._get_available_device_type() == "tpu" else theirs
            return copy(*args, **kwargs)

        return copy_on_either

    return wrap
