"""PyTorch's two ways to offload, by the device's own copies to the host's memory."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tpu import _C
from torch_tpu._patches.registry import Function

#: By device, the gradients that FSDP has asked for, and the CPU tensors that are to get them.
_awaited: dict[int, list[tuple[_C.Offloaded, Tensor]]] = collections.defaultdict(list)


def _offloaded(tensor: Tensor, is_weight: bool = False) -> Callable[[], Tensor] | None:
    """What restores it, unless it is not the device's to offload."""
    if tensor.device.type != "tpu" or tensor.layout != torch.strided or tensor.is_nested:
        return None
    is_weight |= isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)
    if type(tensor) in (Tensor, torch.nn.Parameter):
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        is_plain = not (
            is_wrapped or tensor._is_zerotensor() or torch._is_functional_tensor(tensor)
        )
        return _C.Offloaded(tensor, is_weight).restore if is_plain else None
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    wrapper: Any = tensor.detach()
    names, context = wrapper.__tensor_flatten__()
    fields = {name: getattr(wrapper, name) for name in names}
    parts = {name: _offloaded(x, is_weight) for name, x in fields.items() if isinstance(x, Tensor)}
    found = {name: restore for name, restore in parts.items() if restore}
    if len(found) < len(parts):
        return None
    others = {name: x for name, x in fields.items() if name not in parts}
    rebuild, sizes = type(wrapper).__tensor_unflatten__, (wrapper.size(), wrapper.stride())
    return lambda: rebuild(others | {name: get() for name, get in found.items()}, context, *sizes)


def _is_traced() -> bool:
    """A tracer would not see the device's own copies, and take their results for constants."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # too slow for our import

    return torch.jit.is_tracing() or get_proxy_mode() is not None


def save_inside_the_program(init: Function) -> Function:
    def init_with_our_hooks(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        pack, unpack = self.pack_hook, self.unpack_hook
        self.pack_hook = lambda x: (not _is_traced() and _offloaded(x)) or pack(x)
        self.unpack_hook = lambda packed: packed() if callable(packed) else unpack(packed)

    return init_with_our_hooks


def _read_awaited(device: int) -> None:
    for offloaded, gradient in _awaited.pop(device, ()):
        offloaded.read(gradient)


class _ReadsLater(TorchFunctionMode):
    """FSDP uses the result of a copy that does not block only after its backward pass."""

    def __torch_function__(
        self,
        func: Function,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (
            func is Tensor.to
            and args[1:] == (torch.device("cpu"),)
            and args[0].device.type == "tpu"
        ):
            x = args[0].contiguous()
            if kwargs.get("non_blocking"):
                gradient = torch.zeros_like(x, device="cpu")
                _awaited[x.device.index].append((_C.Offloaded(x, False), gradient))
                return gradient
            _read_awaited(x.device.index)  # it may be added to one of those
        return func(*args, **kwargs)


def read_gradients_later(reduce: Function) -> Function:
    def reduce_without_reading(parameters: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(reduce, parameters, *args, **kwargs)
        if not any(x.offload_to_cpu and x.device.type == "tpu" for x in parameters):
            return call()
        with _ReadsLater():
            result = call()
        for each in parameters:  # to wait for each event would launch the work up to it alone
            each.grad_offload_event = None
        return result

    return reduce_without_reading


def read_gradients_at_the_end(finish: Function) -> Function:
    def finish_and_read(self: Any) -> None:
        finish(self)
        if self._device.type == "tpu" and self._device.index in _awaited:
            _C.before_optimizer_on_host(self._device.index)
            _read_awaited(self._device.index)

    return finish_and_read
