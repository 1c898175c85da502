"""Reads of a tensor's memory, which go through a copy on the host."""

from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from torch_tpu._patches.registry import Function


def print_from_the_host(format_tensor: Function) -> Function:
    def format_copy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.device.type != "tpu":
            return format_tensor(tensor, *args, **kwargs)
        # Older Dynamos format an optimizer's parameters to label their guards. That would copy
        # all the weights, and part the backward pass from the optimizer's step for good.
        if torch.__version__ < "2.13" and torch._guards.CompileContext.try_get():
            return "..."
        return format_tensor(tensor.cpu(), *args, **kwargs)

    return format_copy


def export_only_a_copy(export: Function) -> Function:
    host = (DLDeviceType.kDLCPU, 0)

    def export_copy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensor, torch.Tensor) and tensor.device.type == "tpu":
            if kwargs.get("dl_device") != host or kwargs.get("copy") is False:
                raise BufferError("DLPack cannot share a tpu tensor's memory. Export tensor.cpu().")
            tensor = tensor.cpu()
        return export(tensor, *args, **kwargs)

    return export_copy


def write_from_the_host(write: Function) -> Function:
    def write_copy(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        return write(storage.cpu() if storage.device.type == "tpu" else storage, *args, **kwargs)

    return write_copy


def read_on_the_host(read: Function) -> Function:
    def read_copy(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if storage.device.type != "tpu":
            return read(storage, *args, **kwargs)
        on_host = torch.UntypedStorage(storage.nbytes(), device="cpu")
        return storage.copy_(read(on_host, *args, **kwargs))

    return read_copy
