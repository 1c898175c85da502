"""Attention over jagged nested tensors."""

from typing import Any

from torch import Tensor

from torch_tpu._patches.registry import Function


def attend_on_the_device(original: Function) -> Function:
    def attend(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        settings = dropout_p, is_causal, scale, enable_gqa
        if query.device.type != "tpu":
            return original(query, key, value, attn_mask, *settings)
        from torch.nested._internal import sdpa

        from torch_tpu._attention import jagged

        *operands, attn_mask = sdpa._autocast(query, key, value, attn_mask)
        sdpa._validate_sdpa_input(operands[0], operands[1], operands[2], attn_mask)
        if query.dim() == 4 and query._ragged_idx == 2:
            return jagged.attend(operands, *settings)
        return original(*operands, attn_mask, *settings)

    return attend
