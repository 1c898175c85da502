"""The device's kernels for FlexAttention's two higher-order ops.

They record a mask and modified scores for every query and key, as PyTorch's own reference does.
The lowering computes those a block at a time, and so never holds them.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import (
    _permute_strides,
    flex_attention,
    flex_attention_backward,
)
from torch.fx import GraphModule, Node
from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE, _identity, _vmap_for_bhqkv
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from torch_tpu import _C
from torch_tpu._interop.replays import Replayed

Function = Callable[..., Any]
_LN2 = math.log(2)
_KEY: Any = torch._C.DispatchKey


def _returned(function: Function) -> Node | None:
    graph = function.graph if isinstance(function, GraphModule) else None
    results = [] if graph is None else pytree.tree_leaves(graph.output_node().args)
    return results[0] if results and isinstance(results[0], Node) else None


def _is_score(node: Any) -> bool:
    return isinstance(node, Node) and node is next(iter(node.graph.nodes))


def _is_identity(score_mod: Function) -> bool:
    return score_mod is _identity or _is_score(_returned(score_mod))


def _name(node: Any) -> str:
    """Dynamo's graphs call functions and methods, and AOTAutograd's call overloads."""
    target = getattr(node, "target", "")
    name = getattr(getattr(target, "overloadpacket", target), "__name__", str(target))
    return "div" if target is operator.truediv else name


def _without_factor(node: Any) -> tuple[Any, float]:
    name, args = _name(node), list(getattr(node, "args", ()))
    numbers = [each for each in args if isinstance(each, int | float) and each != 0]
    if name not in ("mul", "div") or len(numbers) != 1 or len(args) != 2 or node.kwargs:
        return node, 1
    if name == "div" and not isinstance(args[0], Node):
        return node, 1
    inner, factor = _without_factor(node.all_input_nodes[0])
    return inner, factor * numbers[0] if name == "mul" else factor / numbers[0]


def _soft_cap(score_mod: Function) -> float:
    """`cap` if it is `cap * tanh(score / cap)`, and otherwise 0."""
    tanh, cap = _without_factor(_returned(score_mod))
    if _name(tanh) != "tanh":
        return 0
    score, factor = _without_factor(tanh.args[0])
    return cap if _is_score(score) and 0 < cap < math.inf and math.isclose(cap * factor, 1) else 0


def _for_each_score(
    function: Function, scores: Sequence[Tensor], query: Tensor, key: Tensor, buffers: Sequence[Any]
) -> Any:
    """`function` takes the first of `scores` before the four indices, and the second after them."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex  # slow

    sizes = (*query.shape[:3], key.size(2))
    indices = [torch.arange(size, dtype=torch.int32, device=query.device) for size in sizes]
    first, second = scores[:1], scores[1:]
    out_dims: Any = [0, *[None] * (4 + len(buffers))] if second else 0
    mapped = _vmap_for_bhqkv(
        function, (0,) * len(first), (0,) * len(second) + (None,) * len(buffers), out_dims
    )
    with TransformGetItemToIndex():
        return mapped(*first, *indices, *second, *buffers)


def _listed(counts: Tensor, indices: Tensor, block_mask: Sequence[Any], like: Tensor) -> Tensor:
    """For each score, whether its block is among these."""
    rows, columns = block_mask[-3:-1]
    places = functools.partial(torch.arange, device=like.device)
    blocks = places(-(-like.size(3) // columns))
    used = places(indices.size(-1)) < counts[..., None]
    dense = ((indices[..., None] == blocks) & used[..., None]).any(-2)
    return dense[..., places(like.size(2)) // rows, :][..., places(like.size(3)) // columns]


def _within_blocks(mask: Tensor, block_mask: Sequence[Any]) -> Tensor:
    """As compiled code has it: all of a full block, and nothing of one that is not listed."""
    counts, indices, full_counts, full_indices = block_mask[2:6]
    mask = mask & _listed(counts, indices, block_mask, mask)
    if full_counts is None:
        return mask
    return mask | _listed(full_counts, full_indices, block_mask, mask)


def _mask(
    query: Tensor, key: Tensor, block_mask: Sequence[Any], buffers: Sequence[Any], by_blocks: bool
) -> Tensor:
    mask = _for_each_score(block_mask[-1], (), query, key, buffers)
    return _within_blocks(mask, block_mask) if by_blocks else mask


def _for_the_op(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    if key.size(0) not in (1, query.size(0)):
        raise RuntimeError(f"Bq and Bkv must broadcast. Got Bq={len(query)} and Bkv={len(key)}")
    return [query, *(x.to(query.dtype).expand(len(query), -1, -1, -1) for x in (key, value))]


def _laid_out_as(x: Tensor, like: Tensor) -> Tensor:
    return _permute_strides(x, like.stride())


def _forward(
    by_blocks: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function,
    block_mask: Sequence[Any],
    scale: float,
    options: dict[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, ...]:
    operands, scores = _for_the_op(query, key, value), None
    if not _is_identity(score_mod):
        products = torch.ops.torch_tpu.attention_scores(*operands[:2], scale)
        scores = _for_each_score(score_mod, [products], query, key, score_buffers)
    mask = _mask(query, key, block_mask, mask_buffers, by_blocks)
    output, normalizers, maxima = torch.ops.torch_tpu.attention(
        *operands, mask, scale, scores, _soft_cap(score_mod), options.get("OUTPUT_MAX", False)
    )
    # PyTorch takes them to be to the base 2, unless it was told to use FlashAttention.
    unit = 1 if options.get("BACKEND") == "FLASH" else _LN2
    maxima = torch.empty_like(normalizers) if maxima is None else maxima / unit
    return _laid_out_as(output, query), normalizers / unit, maxima


def _backward(
    by_blocks: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    normalizers: Tensor,
    grad: Tensor | None,
    grad_normalizers: Tensor | None,
    score_mod: Function,
    joint: Function,
    block_mask: Sequence[Any],
    scale: float,
    options: dict[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Any, ...]:
    own, unit = torch.ops.torch_tpu, 1 if options.get("BACKEND") == "FLASH" else _LN2
    operands, mask = (
        _for_the_op(query, key, value),
        _mask(query, key, block_mask, mask_buffers, by_blocks),
    )
    grad = torch.zeros_like(output) if grad is None else grad
    normalizers = normalizers * unit
    grad_normalizers = None if grad_normalizers is None else grad_normalizers / unit
    scores = slopes = None
    of_buffers: list[Tensor | None] = [None] * len(score_buffers)
    if not _is_identity(score_mod):
        products = own.attention_scores(*operands[:2], scale, grad)
        scores = _for_each_score(score_mod, [products], query, key, score_buffers)
        ones = products.new_ones(()).expand_as(products)
        slopes, *others = _for_each_score(joint, [products, ones], query, key, score_buffers)
        if any(each is not None for each in others):
            shifts = (output.to(products.dtype) * grad).sum(-1)
            shifts = shifts if grad_normalizers is None else shifts - grad_normalizers
            weights = torch.exp(scores - normalizers.nan_to_num(neginf=0)[..., None])
            outer = weights * (own.attention_scores(grad, operands[2], 1.0) - shifts[..., None])
            both = [products, torch.where(mask, outer, 0)]
            found = _for_each_score(joint, both, query, key, score_buffers)[5:]
            pairs = zip(found, score_buffers, strict=True)
            of_buffers = [
                x if x is None else like.new_empty(like.shape).copy_(x) for x, like in pairs
            ]
    saved = output, normalizers, grad_normalizers
    gradients = own.attention_backward(
        grad, *operands, mask, scale, scores, _soft_cap(score_mod), slopes, *saved
    )
    pairs = zip(gradients, (query, key, value), strict=True)
    return *(_laid_out_as(x.sum_to_size(like.shape), like) for x, like in pairs), tuple(of_buffers)


class Captured:
    """One of the two functions above as a single node, which no segment's end can cut."""

    def __init__(self, function: Function, by_blocks: bool, taped: bool) -> None:
        self._function, self._by_blocks, self._taped = function, by_blocks, taped
        self._replayed: dict[int, Replayed] = {}

    def _run(self, leaves: Sequence[Any]) -> list[Any]:
        results = self._function(self._by_blocks, *pytree.tree_unflatten(leaves, self._arguments))
        flat, self._results = pytree.tree_flatten(results)
        return flat

    def __call__(self, *args: Any) -> Any:
        leaves, self._arguments = pytree.tree_flatten(args)
        if (device := args[0].device.index) not in self._replayed:
            self._replayed[device] = Replayed("flex_attention", self._run, device, self._taped)
        return pytree.tree_unflatten(self._replayed[device](*leaves), self._results)


#: By a block mask's indices: their version, and whether its blocks say more than its mask_mod does.
_judged: WeakIdKeyDictionary = WeakIdKeyDictionary()


def _differs(_by_blocks: bool, query: Tensor, key: Tensor, block_mask: Any, buffers: Any) -> Tensor:
    mask = _mask(query, key, block_mask, buffers, False)
    return (mask != _within_blocks(mask, block_mask)).any()


class Compiled:
    """Either op in a compiled graph, where the blocks that a mask lists count too.

    Those from `create_block_mask` add nothing, and would keep a kernel away. To know that costs
    one host read for each mask.
    """

    def __init__(self, target: Any, taped: bool) -> None:
        self.__name__ = "flex_attention"
        function = _forward if target is flex_attention else _backward
        self._calls = {flag: Captured(function, flag, taped) for flag in (False, True)}
        self._differs = Captured(_differs, False, False)

    def _needs_blocks(self, query: Tensor, key: Tensor, block_mask: Any, buffers: Any) -> bool:
        if min(query.size(2), key.size(2)) < _C.FEWEST_KERNEL_TOKENS:
            return True
        tables = [x for x in block_mask[2:6] if x is not None]
        state = [(id(x), 0 if x.is_inference() else x._version) for x in tables]
        if _judged.get(tables[1], [None])[0] != state:
            _judged[tables[1]] = state, bool(self._differs(query, key, block_mask, buffers))
        return bool(_judged[tables[1]][1])

    def __call__(self, *args: Any) -> Any:
        # Without a block mask there is one block, which is made afresh in each call.
        block_mask = args[-5]
        is_one_block = block_mask[-3] >= _LARGE_SPARSE_BLOCK_SIZE
        by_blocks = not is_one_block and self._needs_blocks(args[0], args[1], block_mask, args[-1])
        return self._calls[by_blocks](*args)


OPS = (flex_attention, flex_attention_backward)


@flex_attention.py_impl(_KEY.PrivateUse1)
def _eager_forward(*args: Any) -> Any:
    return Captured(_forward, False, any(x.requires_grad for x in args[:3]))(*args)


@flex_attention_backward.py_impl(_KEY.PrivateUse1)
def _eager_backward(*args: Any) -> Any:
    return Captured(_backward, False, False)(*args)


@flex_attention.py_impl(_KEY.AutocastPrivateUse1)
def _autocast_forward(*args: Any) -> Any:
    dtype = torch.get_autocast_dtype("tpu")
    operands = [x if x.dtype == torch.float64 else x.to(dtype) for x in args[:3]]
    with torch.autocast("tpu", enabled=False):
        return flex_attention(*operands, *args[3:])


flex_attention_backward.fallthrough(_KEY.AutocastPrivateUse1)
