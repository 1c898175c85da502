"""Sends device tensors to other processes by value. A chip's memory cannot be shared."""

import warnings
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions


def _rebuild_storage(data: bytearray, index: int) -> torch.UntypedStorage:
    host = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
    try:
        return host.to(torch.device("tpu", index)).untyped_storage()
    except RuntimeError as error:
        # A pool's worker that raised here would die, and its parent would wait for ever.
        warnings.warn(
            f"torch_tpu: a tensor from another process stays on the CPU: {error}", stacklevel=1
        )
        return host.clone().untyped_storage()


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "tpu":
        return reductions.reduce_storage(storage)
    data = bytearray(storage.nbytes())
    if data:
        torch.frombuffer(data, dtype=torch.uint8).untyped_storage().copy_(storage)
    return _rebuild_storage, (data, storage.device.index)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """PyTorch's reducer drops the bits that mark a lazy conjugate or negation."""
    if tensor.device.type == "tpu" and not tensor.requires_grad:
        tensor = tensor.resolve_conj().resolve_neg()
    return reductions.reduce_tensor(tensor)


def register() -> None:
    ForkingPickler.register(torch.Tensor, _reduce_tensor)
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
