"""GradScaler, after an error that CUDA would have raised in the forward or the backward pass.

Here it comes at the next read, when the scaler has unscaled. It would then take the next step's
gradients to be unscaled too.
"""

import weakref
from typing import Any

import torch

from torch_tpu import _C
from torch_tpu._patches.registry import Function

#: How many launches had failed, and how many nodes autograd had made, at each scaler's last call.
_marks: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


def _abandon_a_failed_step(scaler: Any) -> None:
    failures, nodes = now = _C.failure_count(), torch.autograd._get_sequence_nr()
    earlier_failures, earlier_nodes = _marks.get(scaler, now)
    _marks[scaler] = now
    if failures != earlier_failures and nodes != earlier_nodes:
        scaler._per_optimizer_states.clear()


def begin_anew_after_a_failure(method: Function) -> Function:
    uncompiled = torch._disable_dynamo(_abandon_a_failed_step)

    def in_the_present_step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_enabled() or self._scale is None or self._scale.device.type != "tpu":
            return method(self, optimizer, *args, **kwargs)
        (uncompiled if torch.compiler.is_compiling() else _abandon_a_failed_step)(self)
        try:
            return method(self, optimizer, *args, **kwargs)
        except Exception:
            for name in ("grad_scale", "found_inf"):  # a fused optimizer has them during its step
                vars(optimizer).pop(name, None)
            raise

    return in_the_present_step
