"""The device's kernels for the FlashAttention ops that `varlen_attn` calls.

Packed sequences are one long one, under a mask of segments that the lowering never holds.
"""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torch_tpu._interop.replays import Replayed

_aten, _own = torch.ops.aten, torch.ops.torch_tpu
#: The arguments of PyTorch's ops by name. One that this release lacks is None.
Given = SimpleNamespace


def _heads_first(x: Tensor) -> Tensor:
    return (x if x.dim() == 4 else x[None]).transpose(1, 2)


def _like(x: Tensor, packed: Tensor) -> Tensor:
    shape = (*packed.shape[:-1], x.size(-1))
    result = torch.empty_like(packed) if shape == packed.shape else x.new_empty(shape)
    return result.copy_(x.transpose(1, 2).reshape(shape))


def _sequence_of(places: Tensor, starts: Tensor) -> Tensor:
    """Past the last sequence it is their number."""
    return (places[:, None] >= starts[1:]).sum(1, dtype=torch.int32)


def _mask(given: Given, key_starts: Tensor | None, keys: int) -> Tensor:
    """As in FlashAttention, a sequence's last query stands at its last key."""
    places = functools.partial(torch.arange, dtype=torch.int32, device=given.query.device)
    query, key = places(given.query.size(-3)), places(keys)
    sides = given.window_size_left, 0 if given.is_causal else given.window_size_right
    before, after = (None if side is None or side < 0 else side for side in sides)
    mask = query.new_ones((), dtype=torch.bool)
    if key_starts is None:
        query = query + (keys - len(query))
    else:
        count = len(given.cum_seq_q) - 1
        of_query, of_key = _sequence_of(query, given.cum_seq_q), _sequence_of(key, key_starts)
        mask = (of_query[:, None] == of_key) & (of_key < count)
        ends = key_starts[1:]
        if given.seqused_k is not None:
            ends = key_starts[:-1] + given.seqused_k
            mask = mask & (key < ends[of_key.clamp(max=count - 1)])
        if given.longest:
            # No sequence reaches further, so the blocks beyond are skipped.
            before, after = (given.longest if side is None else side for side in (before, after))
        else:
            query = query + (ends - given.cum_seq_q[1:])[of_query.clamp(max=count - 1)]
    if before is not None:
        mask = mask & (key >= query[:, None] - before)
    return mask if after is None else mask & (key <= query[:, None] + after)


def _operands(given: Given) -> list[Any]:
    key, value, key_starts = given.key, given.value, given.cum_seq_k
    if (table := given.block_table) is not None:
        key, value = (x[table.clamp(0, len(x) - 1)].flatten(0, 2) for x in (key, value))
        key_starts = torch.arange(len(table) + 1, device=key.device) * (len(key) // len(table))
    mask = _mask(given, key_starts, key.size(-3))
    return [*map(_heads_first, (given.query, key, value)), mask, given.scale, None, 0]


def _forward(given: Given) -> list[Tensor]:
    output, normalizers, _ = _own.attention(*_operands(given), False)
    return [_like(output, given.query), normalizers[0] if given.query.dim() == 3 else normalizers]


def _backward(given: Given) -> list[Tensor]:
    grad, output = _heads_first(given.grad_out), _heads_first(given.out)
    normalizers = given.logsumexp.reshape(grad.shape[:3])
    gradients = _own.attention_backward(grad, *_operands(given), None, output, normalizers, None)
    return list(map(_like, gradients, (given.query, given.key, given.value)))


def _check(given: Given) -> None:
    starts = given.cum_seq_q
    if given.dropout_p or given.return_debug_mask or given.alibi_slopes is not None:
        raise NotImplementedError("On the tpu device it has no dropout, debug mask or ALiBi slopes")
    if given.query.dim() != (4 if starts is None else 3):
        raise ValueError(f"expected (token, head, feature), but got {tuple(given.query.shape)}")
    if given.block_table is not None and given.seqused_k is None:
        raise ValueError("a block_table needs seqused_k")
    if starts is None:
        return
    if starts.dim() != 1 or len(starts) < 2 or starts.is_floating_point():
        raise ValueError("cu_seq_q must be a vector of integers, and one longer than the batch")
    if given.block_table is None and getattr(given.cum_seq_k, "shape", None) != starts.shape:
        raise ValueError("cu_seq_k must have the shape of cu_seq_q")


def _longest(given: Given) -> int:
    """A bound on the sequences' lengths, if the queries and the keys are packed alike, or else 0.

    It is a power of two, since each bound is another program.
    """
    starts = given.cum_seq_q, given.cum_seq_k
    if starts[1] is None or given.seqused_k is not None:
        return 0
    places = {(x.data_ptr(), x.stride()) for x in starts}
    return 1 << max(int(given.max_k) - 1, 0).bit_length() if len(places) == 1 else 0


_OPTIONAL = ["seqused_k", "block_table", "alibi_slopes", "return_debug_mask"]


@functools.cache
def _replayed(
    function: Callable[[Given], list[Tensor]], names: tuple[str, ...], device: int, taped: bool
) -> Replayed:
    def run(values: Sequence[Any]) -> list[Tensor]:
        return function(Given(**dict(zip(names, values, strict=True))))

    return Replayed("varlen_attn", run, device, taped)


def _call(function: Any, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Tensor]:
    schema = op.default._schema.arguments
    named = dict.fromkeys(_OPTIONAL) | {each.name: each.default_value for each in schema}
    given = Given(**named | dict(zip((each.name for each in schema), args, strict=False)) | kwargs)
    _check(given)
    named = vars(given) | {"longest": _longest(given)}
    for unused in ("max_q", "max_k", "rng_state", "unused"):
        named.pop(unused, None)
    taped = function is _forward and given.query.requires_grad
    return _replayed(function, tuple(named), given.query.device.index, taped)(*named.values())


def forward(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    output, normalizers = _call(_forward, _aten._flash_attention_forward, args, kwargs)
    random_state = (output.new_empty(shape, dtype=torch.uint64) for shape in [(2,), ()])
    return output, normalizers, *random_state, output.new_empty(0)


def forward_into(out: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    output, normalizers, *_ = forward(*args, **kwargs)
    out.copy_(output)
    return normalizers


def backward(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    return tuple(_call(_backward, _aten._flash_attention_backward, args, kwargs))
