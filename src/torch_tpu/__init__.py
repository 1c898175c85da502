"""A PyTorch backend for TPUs. Importing it adds the `tpu` device and the `torch.tpu` module."""

import importlib
from typing import TYPE_CHECKING

from torch_tpu import _compatibility

# The extension must not be loaded before this: under another torch it fails on a symbol, or worse.
_compatibility.check_torch()

from torch_tpu import _registration, tpu  # noqa: E402
from torch_tpu._version import __version__ as __version__  # noqa: E402

# The rest is loaded at its first use, since on a TPU host every `import torch` runs this file.
if TYPE_CHECKING:
    from torch_tpu._estimate import Estimate, Program, estimate, estimate_program
    from torch_tpu._export import Exported, export, load
    from torch_tpu._interop.arrays import from_jax, from_numpy, to_jax, to_numpy
    from torch_tpu._tools.check import CheckError, check
    from torch_tpu._tools.explain import Explanation, explain

__all__ = [
    "CheckError",
    "Estimate",
    "Explanation",
    "Exported",
    "Program",
    "check",
    "estimate",
    "estimate_program",
    "explain",
    "export",
    "from_jax",
    "from_numpy",
    "load",
    "to_jax",
    "to_numpy",
    "tpu",
]
_LAZY = {
    "_estimate": ["Estimate", "Program", "estimate", "estimate_program"],
    "_export": ["Exported", "export", "load"],
    "_interop.arrays": ["from_jax", "from_numpy", "to_jax", "to_numpy"],
    "_tools.check": ["CheckError", "check"],
    "_tools.explain": ["Explanation", "explain"],
}

if not TYPE_CHECKING:  # where it would hide a misspelt name

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_registration.register()
