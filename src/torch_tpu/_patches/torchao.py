"""Where torchao takes every accelerator for CUDA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tpu._patches.registry import Function


def multiply_without_reading(original: Function) -> Function:
    def safe_int_mm(input: Tensor, mat2: Tensor) -> Any:
        return torch._int_mm(input, mat2) if input.device.type == "tpu" else original(input, mat2)

    return safe_int_mm


def _with_another(check: str, answer: Any) -> Callable[[Function], Function]:
    """While a weight on the device is quantized, the function named `check` gives `answer`."""

    def wrap(original: Function) -> Function:
        def quantize(*args: Any, **kwargs: Any) -> Any:
            weight = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
            if weight.device.type != "tpu":
                return original(*args, **kwargs)
            from unittest import mock  # which is slow to import

            with mock.patch(check, return_value=answer):
                return original(*args, **kwargs)

        return quantize

    return wrap


pack_without_a_gpu = _with_another("torch.cuda.get_device_capability", (8, 0))
scale_without_a_gpu = _with_another("torchao.quantization.quant_api._check_hardware_support", None)
