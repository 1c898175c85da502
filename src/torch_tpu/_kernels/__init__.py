"""What the core asks for a kernel's text, as `KernelMaker` in csrc/runtime/kernel_library.h."""

import functools
import hashlib
import importlib.metadata
import importlib.resources
import importlib.util
import json
import warnings

from torch_tpu._interop import modules
from torch_tpu._kernels import blocks, tracer


@functools.cache
def identity() -> str:
    if importlib.util.find_spec("jax") is None:
        return ""
    files = importlib.resources.files(tracer.PACKAGE).iterdir()
    sources = sorted(file.read_bytes() for file in files if file.name.endswith(".py"))
    versions = map(importlib.metadata.version, ("jax", "jaxlib"))
    return " ".join([*versions, hashlib.sha256(b"".join(sources)).hexdigest()])


def with_blocks(request: str) -> list[str]:
    given = json.loads(request)
    return list(dict.fromkeys(json.dumps(given | choice) for choice in blocks.choices(given)))


def functions(request: str, name: str) -> str:
    return modules.renamed_functions(tracer.module_for(request), name)


@functools.lru_cache(64)
def warn(message: str) -> None:
    """Once for each message."""
    warnings.warn(f"torch_tpu: {message} (TORCH_TPU_KERNELS=off silences this).", stacklevel=2)
