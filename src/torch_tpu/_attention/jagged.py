"""`scaled_dot_product_attention` on jagged nested tensors of (batch, head, token, feature)."""

from typing import Any

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths
from torch.nn.functional import scaled_dot_product_attention


def _places(x: Any) -> tuple[Tensor, Tensor]:
    """Where each step of each sequence lies among the tokens, and whether there is such a step."""
    offsets = x.offsets()
    lengths = offsets.diff() if x.lengths() is None else x.lengths()
    steps = torch.arange(x._get_max_seqlen(), device=offsets.device)
    exists = steps < lengths[:, None]
    return torch.where(exists, offsets[:-1, None] + steps, 0), exists


def _packed(jagged: list[Any], tokens: list[Tensor], causal: bool, scale: float | None) -> Tensor:
    starts, longest = jagged[0].offsets().int(), jagged[0]._get_max_seqlen()
    output: Tensor = torch.ops.aten._flash_attention_forward(
        *tokens, starts, starts, longest, longest, 0.0, causal, False, scale=scale
    )[0]
    return output


def _padded(jagged: list[Any], tokens: list[Tensor], causal: bool, **options: Any) -> Tensor:
    places, exists = zip(*map(_places, jagged), strict=True)
    query, key, value = (
        torch.where(held[..., None, None], x[at], 0).transpose(1, 2)
        for x, at, held in zip(tokens, places, exists, strict=True)
    )
    mask = exists[1][:, None, None]
    if causal:
        mask = mask & mask.new_ones(query.size(2), key.size(2)).tril()
    output = scaled_dot_product_attention(query, key, value, mask, **options).transpose(1, 2)
    count = len(tokens[0])
    rows = output.new_zeros(count + 1, *output.shape[2:])
    return rows.index_put((torch.where(exists[0], places[0], count),), output)[:count]


def attend(
    jagged: list[Any], dropout_p: float, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor:
    """Self-attention runs on the packed tokens, as `varlen_attn` does. The rest is padded."""
    query, key, value = jagged
    tokens = [x.values().transpose(0, 1) for x in jagged]
    if not query.size(0) == key.size(0) == value.size(0):
        raise ValueError("Expected query, key, and value to have the same number of sequences")
    is_packed_alike = all(x.lengths() is None and x.size(2) == query.size(2) for x in jagged)
    has_its_heads = enable_gqa or query.size(1) == key.size(1)
    if is_packed_alike and has_its_heads and not dropout_p:
        output = _packed(jagged, tokens, is_causal, scale)
    else:
        options = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": enable_gqa}
        output = _padded(jagged, tokens, is_causal, **options)
    result: Tensor = nested_view_from_values_offsets_lengths(
        output,
        query.offsets(),
        query.lengths(),
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    )
    return result.transpose(1, 2)
