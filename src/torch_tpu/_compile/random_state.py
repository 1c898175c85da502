"""How a checkpointed region draws the same numbers twice. PyTorch's ops know only its devices."""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims import rng_prims
from torch.utils._pytree import tree_leaves

from torch_tpu import tpu


def _device_in(arguments: Any) -> torch.device:
    devices = (x.device if isinstance(x, torch.Tensor) else x for x in tree_leaves(arguments))
    return next(x for x in devices if isinstance(x, torch.device) and x.type == "tpu")


def _run_and_save(op: Any, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Any]:
    return tpu.get_rng_state(_device_in((args, kwargs))), op(*args, **kwargs)


def _run_again(state: torch.Tensor, op: Any, *args: Any, **kwargs: Any) -> Any:
    device = _device_in((args, kwargs))
    current = tpu.get_rng_state(device)
    tpu.set_rng_state(state, device)
    try:
        return op(*args, **kwargs)
    finally:
        tpu.set_rng_state(current, device)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    rng_prims.run_and_save_rng_state: _run_and_save,
    rng_prims.run_with_rng_state: _run_again,
}
