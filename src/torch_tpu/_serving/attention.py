"""`torch.tpu.paged_attention` as an attention implementation of `transformers`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from torch_tpu import _C, tpu

_LANES, _SUBLANES, _WORD_BYTES = 128, 8, 4


class UnsupportedAttentionError(NotImplementedError):
    pass


def kernel_shape(heads: int, width: int, dtype: torch.dtype) -> tuple[int, int]:
    """The fewest key heads and features, at least these, that the TPU's kernel takes."""
    words = -(-2 * heads * dtype.itemsize // _WORD_BYTES)
    tiled = 1 << (words - 1).bit_length() if words < _SUBLANES else words + -words % _SUBLANES
    return tiled * _WORD_BYTES // (2 * dtype.itemsize), width + -width % _LANES


def stored_dtype(dtype: torch.dtype) -> torch.dtype:
    """To write a row of a bfloat16 array, the CPU's compiler converts all of it and back."""
    return torch.int16 if dtype == torch.bfloat16 and _C.is_for_the_cpu() else dtype


def _widened(x: Tensor, heads: int, width: int) -> Tensor:
    """[1, head, token, feature] as [token, head, feature], with zeros up to that shape."""
    x = x[0].transpose(0, 1)
    more = (0, width - x.size(2), 0, heads - x.size(1))
    return pad(x, more) if any(more) else x


class Step:
    """What a model is given as its cache, for one batch. This one only notes how it is used."""

    def __init__(self, device: torch.device) -> None:
        #: With four axes, it keeps the model from building a mask.
        self.mask = torch.empty((1, 1, 1, 1), dtype=torch.bool, device=device)
        #: For each layer that has attended, the shape, dtype and device of its keys and values.
        self.cached: dict[int, list[Any]] = {}
        self._newest: tuple[Tensor, Tensor, int] | None = None

    def arguments(self) -> dict[str, Any]:
        return {"attention_mask": self.mask, "cache": self, "paged_step": self, "use_cache": False}

    def update(
        self, key: Tensor, value: Tensor, layer: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        self._newest = key, value, layer
        return key, value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        newest, self._newest = self._newest, None
        if newest is None or newest[0] is not key or newest[1] is not value:
            raise UnsupportedAttentionError("it attends to other keys and values than it caches")
        if key.shape != value.shape or key.dtype != query.dtype:
            raise UnsupportedAttentionError("its keys and values differ in shape or dtype")
        self.cached[newest[2]] = [(key.shape, key.dtype, key.device)] * 2
        return self._attend(query, *newest, **options)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, **_: Any) -> Tensor:
        return query.transpose(1, 2)


class Sequences(NamedTuple):
    """Pages and slots are those of the first layer. Each other layer has the pages that follow."""

    slots: Tensor
    lengths: Tensor
    table: Tensor
    starts: Tensor


class Layout(NamedTuple):
    page_size: int
    #: By layer, for those that have one.
    windows: dict[int, int]


class PagedStep(Step):
    def __init__(self, rows: Tensor, sequences: Sequences, layout: Layout) -> None:
        """`rows` is the cache as (slot, 2 * key head, feature), in its `stored_dtype`."""
        super().__init__(rows.device)
        self._rows, self._sequences, self._layout = rows, sequences, layout

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, **options: Any
    ) -> Tensor:
        rows, of, page = self._rows, self._sequences, self._layout.page_size
        heads, width = rows.size(1) // 2, rows.size(2)
        new = torch.stack([_widened(x, heads, width) for x in (key, value)], 2).flatten(1, 2)
        rows.index_put_((of.slots + layer * page,), new.view(rows.dtype))
        output = tpu.paged_attention(
            _widened(query, query.size(1) // key.size(1) * heads, width),
            rows.view(key.dtype).unflatten(0, (-1, page)),
            of.lengths,
            of.table + layer,
            of.starts,
            sliding_window=self._layout.windows.get(layer),
            **options,
        )
        return output[None, :, : query.size(1), : query.size(3)]


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged_step: Step | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Outside the engine it is `sdpa`."""
    if paged_step is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    has_bias = any(kwargs.get(name) is not None for name in ("s_aux", "position_bias"))
    if has_bias or attention_mask is not paged_step.mask:
        raise UnsupportedAttentionError("it has a mask, a bias or sinks of its own")
    scale = kwargs.get("scaling") or query.size(3) ** -0.5
    output = paged_step.attend(query, key, value, scale=scale, soft_cap=kwargs.get("softcap"))
    return output.contiguous(), None
