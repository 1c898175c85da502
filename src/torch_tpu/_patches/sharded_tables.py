"""Embedding tables that are DTensors, sharded by rows.

A sparse gradient is replicated, with the batch's own ids. So it has one size on every rank and
costs only the rows that it names. An update takes the part that lies in the rank's shard.
"""

import sys
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_tpu._patches.registry import Function

_aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_MAX_MODE = 2


def is_dtensor(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def whole(x: Any) -> Any:
    """A plain tensor is taken to be the same on every rank."""
    if not is_dtensor(x):
        return x
    return x._local_tensor if x.is_sparse else x.full_tensor()


def _replicated(local: Tensor, mesh: Any) -> Any:
    """As `DTensor.from_local`, which takes a view, and a sparse tensor has none."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    strides = torch._prims_common.make_contiguous_strides_for(local.shape)
    meta = TensorMeta(local.shape, strides if local.is_sparse else local.stride(), local.dtype)
    spec = DTensorSpec(mesh, (dist.tensor.Replicate(),) * mesh.ndim, meta)
    return dist.tensor.DTensor(local, spec, requires_grad=False)


def _on_replicas(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    spread = next(filter(is_dtensor, args))
    if not all(each.is_replicate() for each in spread.placements):
        raise NotImplementedError(f"{op} takes a DTensor only if it is replicated")
    result = op(*(x._local_tensor if is_dtensor(x) else x for x in args), **kwargs)
    return _replicated(result, spread.device_mesh) if isinstance(result, Tensor) else result


def add_sparse_ops(module: ModuleType) -> None:
    """Those with which autograd keeps a sparse gradient, and a user looks at one."""
    names = "_indices _values _nnz _coalesce is_coalesced _to_dense sparse_dim dense_dim"
    for name in [*names.split(), "_sparse_coo_tensor_with_dims_and_tensors"]:
        handlers = module.DTensor._op_dispatcher._custom_op_handlers
        handlers.setdefault(getattr(_aten, name).default, _on_replicas)


def own_rows(table: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The ids' places in this rank's shard, or 0, and which of them it holds."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if not all(each.is_replicate() or each.is_shard(0) for each in table.placements):
        raise NotImplementedError(f"expected a table sharded by rows, but got {table.placements}")
    shape, offset = compute_local_shape_and_global_offset(
        table.shape, table.device_mesh, table.placements
    )
    return _within(ids, offset[0], shape[0])


def _within(ids: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    held = (ids >= first) & (ids < first + count)
    return torch.where(held, ids - first, 0), held


def shard_sparse_too(original: Function) -> Function:
    def to_shard(shard: Any, local: Tensor, mesh: Any, mesh_dim: int, index: int) -> Any:
        if not (local.is_sparse and local.device.type == "tpu" and shard.dim == 0):
            return original(shard, local, mesh, mesh_dim, index)
        # The other ranks' entries stay as zeros, since dropping them would need their count.
        size, indices, values = local.size(0), local._indices(), local._values()
        longest = -(-size // mesh.size(mesh_dim))
        count = max(min(longest, size - index * longest), 0)
        rows, held = _within(indices[0], index * longest, count)
        indices = torch.cat([rows[None], indices[1:]])
        values = torch.where(held.view(-1, *[1] * local.dense_dim()), values, 0)
        if count == 0:
            indices, values = indices[:, :0], values[:0]
        shape = (count, *local.shape[1:])
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)

    return to_shard


class _OwnRows(torch.autograd.Function):
    """The rows that this rank holds, and zeros. Its gradient must be that of their sum."""

    @staticmethod
    def forward(ctx: Any, table: Any, ids: Tensor, settings: tuple[int, bool, bool]) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.mesh, ctx.rows, ctx.settings = table.device_mesh, table.size(0), settings
        torch._assert_async(((ids >= 0) & (ids < ctx.rows)).all(), "index out of range in a table")
        places, held = own_rows(table, ids)
        local = table._local_tensor
        if len(local) == 0:
            return torch.zeros(len(ids), local.size(1), dtype=local.dtype, device=local.device)
        return torch.where(held[:, None], local.index_select(0, places), 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        local = _aten.embedding_backward(grad, *ctx.saved_tensors, ctx.rows, *ctx.settings)
        return _replicated(local, ctx.mesh), None, None


def _embedding_bag(table: Any, *rest: Any) -> Any:
    if not is_dtensor(table):
        return _aten.embedding_bag.padding_idx.decompose(table, *rest)
    ids, offsets, by_frequency, mode, sparse, factors, has_last, padding = map(whole, rest)
    mesh, from_local = table.device_mesh, dist.tensor.DTensor.from_local
    shares = [dist.tensor.Partial() if each.is_shard() else each for each in table.placements]
    everywhere: list[Any] = [dist.tensor.Replicate()] * mesh.ndim
    padding = -1 if padding is None else padding % table.size(0)
    rows = _OwnRows.apply(table, ids, (padding, by_frequency, sparse))
    if mode == _MAX_MODE:
        rows, shares = from_local(rows, mesh, shares).full_tensor(), everywhere
    if factors is not None:
        factors = from_local(factors, mesh, everywhere).to_local(grad_placements=shares)
    # Each id's row is its own here, and a last one stands for the padding.
    places = torch.arange(len(ids), dtype=ids.dtype, device=ids.device)
    bags, *others = torch.embedding_bag(
        torch.nn.functional.pad(rows, (0, 0, 0, 1)),
        torch.where(ids == padding, len(ids), places),
        offsets,
        False,
        mode,
        False,
        factors,
        has_last,
        len(ids),
    )
    return from_local(bags, mesh, shares).redistribute(mesh, everywhere), *others


def _sparse_gradient(grad: Any, ids: Any, *rest: Any) -> Any:
    local = _aten.embedding_sparse_backward.default.decompose(whole(grad), whole(ids), *rest)
    return _replicated(local, grad.device_mesh) if is_dtensor(grad) else local


def register() -> None:
    """PyTorch composes both ops of others, for which DTensor has no rules."""
    _library.impl("embedding_bag.padding_idx", _embedding_bag, "AutogradPrivateUse1")
    _library.impl("embedding_sparse_backward", _sparse_gradient, "AutogradPrivateUse1")
