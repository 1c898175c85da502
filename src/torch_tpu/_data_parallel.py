"""The three copies that `nn.DataParallel` needs, which PyTorch has only for CUDA."""

from collections.abc import Sequence

import torch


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
