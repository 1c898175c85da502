"""L-BFGS, without a read for each vector of its history."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tpu._patches.registry import Function


class _FactorsOnTheDevice(TorchFunctionMode):
    """PyTorch turns a tensor that is given as `alpha` into a number, which reads it."""

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        factor = kwargs.get("alpha")
        if func is Tensor.add_ and isinstance(factor, Tensor):
            return args[0].addcmul_(args[1], factor)
        return func(*args, **kwargs)


def keep_factors_on_the_device(original: Function) -> Function:
    def step(self: Any, closure: Callable[[], Any]) -> Any:
        if torch.compiler.is_compiling() or any(x.device.type != "tpu" for x in self._params):
            return original(self, closure)
        mode = _FactorsOnTheDevice()

        def users_closure() -> Any:
            mode.__exit__(None, None, None)
            try:
                return closure()
            finally:
                mode.__enter__()

        with mode:
            return original(self, users_closure)

    return step
