"""Makes `tpu` a device of PyTorch."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch._tensor_str
from torch.utils._pytree import tree_map_only

from torch_tpu import _C, _platform, _runtime, _settings, tpu


def _print_from_the_host(
    format_tensor: Callable[[torch.Tensor, int], str],
) -> Callable[[torch.Tensor, int], str]:
    """Formatting runs about ten ops, each of which would be a compile and a wait on the device.

    PyTorch makes this one copy itself for its other lazy devices, from a list that is fixed.
    """

    @functools.wraps(format_tensor)
    def format_copy(tensor: torch.Tensor, indent: int) -> str:
        return format_tensor(tensor.cpu() if tensor.device.type == "tpu" else tensor, indent)

    return format_copy


def _choose_as_for_the_cpu(choose: Callable[..., Any]) -> Callable[..., Any]:
    """A chunked linear_cross_entropy sums in 16 bits on a device that PyTorch does not list."""

    def stand_in(device: torch.device) -> torch.device:
        return torch.device("cpu") if device.type == "tpu" else device

    @functools.wraps(choose)
    def choose_for_stand_in(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.device, stand_in, (args, kwargs))
        return choose(*args, **kwargs)

    return choose_for_stand_in


def register() -> None:
    taken_by = torch._C._get_privateuse1_backend_name()
    if taken_by != "privateuseone":
        raise ImportError(
            f"PyTorch has one slot for an outside device, and {taken_by!r} is already in it"
        )
    torch.utils.rename_privateuse1_backend("tpu")
    # A bad setting is reported at the device's first use, and must not break the import.
    with contextlib.suppress(ValueError):
        _C.set_device_count(max(_platform.expected_devices(_settings.read()), 1))
    _C.set_starter(_runtime.start)
    _C.register_backend()
    torch._register_device_module("tpu", tpu)
    sys.modules["torch.tpu"] = tpu
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch._tensor_str._tensor_str = _print_from_the_host(torch._tensor_str._tensor_str)
    options: Any = getattr(torch.nn, "LinearCrossEntropyOptions", None)  # since torch 2.13
    if hasattr(options, "_adjust"):
        options._adjust = _choose_as_for_the_cpu(options._adjust)
