"""`flex_attention` and `varlen_attn`, as masks and scores for the ops in csrc/ops/attention."""

import importlib
from typing import Any

import torch

_VARLEN_OPS = {
    "_flash_attention_forward": "forward",
    "_flash_attention_forward_no_dropout_inplace": "forward_into",
    "_flash_attention_backward": "backward",
}
_library = torch.library.Library("aten", "IMPL")


def register() -> None:
    """FlexAttention's kernels come with its module, by a patch."""
    for op, name in _VARLEN_OPS.items():

        def kernel(*args: Any, _name: str = name, **kwargs: Any) -> Any:
            return getattr(importlib.import_module(f"{__name__}.varlen"), _name)(*args, **kwargs)

        if hasattr(torch.ops.aten, op):
            _library.impl(op, kernel, "PrivateUse1")
