"""Adagrad and SparseAdam on the rows that a sparse gradient names, without coalescing it.

The first entry of each row gets the sum of all, and the others add zeros. So the number of distinct
rows is never needed.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tpu._patches.registry import Function
from torch_tpu._patches.sharded_tables import is_dtensor, own_rows, whole


def _local(table: Any) -> Any:
    return table.to_local() if is_dtensor(table) else table


class _Rows:
    """Those of a gradient's entries. 16-bit floats are read as float32."""

    def __init__(self, weight: Tensor, grad: Tensor, maximize: bool) -> None:
        merge = torch.ops.torch_tpu.merge_duplicates
        indices, sums, firsts = merge(grad._indices(), grad._values(), max(grad.shape) < 2**31)
        if is_dtensor(weight):
            rows, held = own_rows(weight, indices[0])
            indices, firsts = torch.cat([rows[None], indices[1:]]), firsts & held
        self.grad: Tensor = -sums if maximize else sums
        self._indices, self._firsts = indices, firsts.view(-1, *[1] * grad.dense_dim())

    def read(self, table: Tensor) -> Tensor:
        rows: Tensor = _local(table)[tuple(self._indices)]
        return rows.to(self.grad.dtype)

    def add(self, table: Tensor, rows: Tensor) -> None:
        local, changes = _local(table), torch.where(self._firsts, rows, 0)
        local.add_(
            torch.sparse_coo_tensor(self._indices, changes, local.shape, check_invariants=False)
        )


def _rows(weight: Tensor, grad: Tensor, maximize: bool) -> _Rows | None:
    """None if there is nothing to update."""
    is_empty = whole(grad)._nnz() == 0 or _local(weight).numel() == 0
    return None if is_empty else _Rows(weight, whole(grad), maximize)


def _is_ours(grad: Tensor) -> bool:
    if not (grad.is_sparse and grad.device.type == "tpu" and grad.is_floating_point()):
        return False
    return type(whole(grad)) is Tensor and whole(grad).sparse_dim() > 0


def _divided(lists: tuple[list[Any], ...]) -> tuple[list[list[Any]], list[list[Any]]]:
    """A list for each parameter that is updated here, and the lists of the others."""
    ours = [_is_ours(grad) for grad in lists[1]]
    others = [[x for x, taken in zip(each, ours, strict=True) if not taken] for each in lists]
    return [row for *row, taken in zip(*lists, ours, strict=True) if taken], others


def adagrad_without_reads(original: Function) -> Function:
    def adagrad(*lists: list[Any], **given: Any) -> Any:
        unusual = any(given.get(name) for name in ("weight_decay", "differentiable", "fused"))
        if len(lists) != 4 or not given.get("has_sparse_grad") or unusual:
            return original(*lists, **given)
        ours, others = _divided(lists)
        for weight, grad, squares, step in ours:
            rate = given["lr"] / (1 + (step.add_(1).item() - 1) * given["lr_decay"])
            if (rows := _rows(weight, grad, given["maximize"])) is None:
                continue
            rows.add(squares, rows.grad.square())
            total = rows.read(squares)
            rows.add(weight, -rate * (rows.grad / (total.sqrt() + given["eps"])))
        return original(*others, **given) if others[0] else None

    return adagrad


def adam_without_reads(original: Function) -> Function:
    def sparse_adam(*lists: list[Any], **given: Any) -> Any:
        if len(lists) != 5:
            return original(*lists, **given)
        ours, others = _divided(lists)
        beta1, beta2 = given["beta1"], given["beta2"]
        for weight, grad, means, squares, step in ours:
            if (rows := _rows(weight, grad, given["maximize"])) is None:
                continue
            rows.add(means, (rows.grad - rows.read(means)) * (1 - beta1))
            rows.add(squares, (rows.grad.square() - rows.read(squares)) * (1 - beta2))
            # Read again, so that XLA has no later use of the old tables, and copies none.
            mean, square = rows.read(means), rows.read(squares)
            rate = given["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
            rows.add(weight, -rate * (mean / (square.sqrt() + given["eps"])))
        return original(*others, **given)

    return sparse_adam
