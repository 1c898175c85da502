"""A PyTorch backend for TPUs. Importing it adds the `tpu` device and the `torch.tpu` module."""

from torch_tpu import _compatibility

# The extension must not be loaded before this: under another torch it fails on a symbol, or worse.
_compatibility.check_torch()

from torch_tpu import _registration, tpu  # noqa: E402
from torch_tpu._estimate import Estimate, Program, estimate, estimate_program  # noqa: E402
from torch_tpu._exchange import from_jax, from_numpy, to_jax, to_numpy  # noqa: E402
from torch_tpu._export import Exported, export, load  # noqa: E402
from torch_tpu._tools.check import CheckError, check  # noqa: E402
from torch_tpu._tools.explain import Explanation, explain  # noqa: E402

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
__version__ = "0.1.0"

_registration.register()
