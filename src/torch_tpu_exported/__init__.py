"""Opens the files of `torch_tpu.export` without PyTorch, as JAX functions."""

import os
from collections.abc import Callable
from typing import Any

from torch_tpu_exported._format import FORMAT_VERSION, Archive, FormatError

__all__ = ["FORMAT_VERSION", "Archive", "FormatError", "load_jax"]


def load_jax(path: str | os.PathLike[str]) -> Callable[..., Any]:
    """The saved model as a function of JAX arrays, which works under `jax.jit`."""
    return Archive.load(path).to_jax()
