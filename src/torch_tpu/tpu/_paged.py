"""Attention over a cache in pages."""

from typing import Any

import torch
from torch import Tensor


def paged_attention(
    query: Tensor,
    kv_pages: Tensor,
    kv_lengths: Tensor,
    page_table: Tensor,
    query_starts: Tensor,
    *,
    scale: float | None = None,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Tensor:
    """Causal attention for a ragged batch of prompts and single tokens, with no gradient.

    Args:
        query: (token, head, feature), with the sequences one after another.
        kv_pages: (page, position, 2 * key head, feature), with each head's key and then its value.
            It holds the queries' own keys already, and has their dtype, int8 or float8.
        kv_lengths: (sequence), the tokens that each has in the cache. Its queries are the last.
        page_table: (sequence, page), each one's pages in order. Only those in use are read.
        query_starts: (sequence + 1), where each one's queries begin, and where the last one's end.
            A sequence may have none, and the rows past the end give zeros.
        scale: Multiplies the scores. By default it is 1 / sqrt(features).
        sliding_window: How many keys a query sees, with its own.
        soft_cap: Makes each score `soft_cap * tanh(score / soft_cap)`.
        k_scale, v_scale: Multiply the stored keys and values.
    """
    tensors = query, kv_pages, kv_lengths, page_table, query_starts
    if query.device.type != "tpu" or any(x.device != query.device for x in tensors):
        devices = ", ".join(str(x.device) for x in tensors)
        raise ValueError(f"paged_attention takes tensors on one tpu device, but got {devices}")
    if torch.is_grad_enabled() and (query.requires_grad or kv_pages.requires_grad):
        raise RuntimeError("paged_attention has no gradient: call it under torch.no_grad()")
    op: Any = torch.ops.torch_tpu.paged_attention.default
    output: Tensor = op(*tensors, scale, sliding_window, soft_cap, k_scale, v_scale)
    return output
