"""PyTorch's dtypes as NumPy's, and back."""

from typing import Any

import ml_dtypes
import numpy as np
import torch


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def torch_dtype(dtype: Any) -> torch.dtype:
    found = getattr(torch, np.dtype(dtype).name, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"PyTorch has no dtype for {dtype}")
    return found
