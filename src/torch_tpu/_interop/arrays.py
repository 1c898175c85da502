"""Arrays to and from NumPy and JAX. Each way is a copy through the host."""

from typing import Any

import numpy as np
import torch

from torch_tpu._interop.dtypes import numpy_dtype, torch_dtype

_UNSIGNED = {1: torch.uint8, 2: torch.uint16}


def _bits(dtype: torch.dtype) -> torch.dtype:
    """bfloat16 and the float8 types cross as integers, since NumPy itself has neither."""
    return _UNSIGNED[dtype.itemsize] if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy of the tensor, in any dtype that NumPy or `ml_dtypes` has."""
    host = tensor.detach().to("cpu", copy=True).resolve_conj().resolve_neg()
    return host.view(_bits(host.dtype)).numpy().view(numpy_dtype(host.dtype))


def from_numpy(array: Any, device: torch.device | str | int = "tpu") -> torch.Tensor:
    """A copy of the array on the device."""
    host = np.asarray(array)
    dtype = torch_dtype(host.dtype)
    host = np.require(host, host.dtype.newbyteorder("="), ["C", "W"])
    return torch.from_numpy(host.view(numpy_dtype(_bits(dtype)))).view(dtype).to(device, copy=True)


def to_jax(tensor: torch.Tensor) -> Any:
    """A copy on JAX's default device. 64-bit types narrow unless JAX has them enabled."""
    from torch_tpu._interop.jax_tracing import jax

    return jax.device_put(to_numpy(tensor))


def from_jax(array: Any, device: torch.device | str | int = "tpu") -> torch.Tensor:
    """A copy of the JAX array on the device."""
    return from_numpy(array, device)
