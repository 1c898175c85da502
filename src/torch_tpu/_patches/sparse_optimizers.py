"""Adagrad and SparseAdam on the rows that a sparse gradient names, without coalescing it.

Each entry gets the sum of all that name its row. Those then write the same values, so the number of
distinct rows is never needed.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tpu._patches.registry import Function
from torch_tpu._patches.sharded_tables import is_dtensor, own_rows, whole


class _Rows:
    """Those of a gradient's entries. 16-bit floats are read as float32."""

    def __init__(self, grad: Tensor, maximize: bool) -> None:
        fit_32_bits = max(grad.shape) < 2**31
        sums = torch.ops.torch_tpu.sum_duplicates(grad._indices(), grad._values(), fit_32_bits)
        self.grad: Tensor = -sums if maximize else sums
        self._places = tuple(grad._indices())

    def read(self, table: Tensor) -> Tensor:
        return table[self._places].to(self.grad.dtype)

    def write(self, table: Tensor, rows: Tensor) -> Tensor:
        table.index_put_(self._places, rows.to(table.dtype))
        return rows


class _RowsOfShard(_Rows):
    """An entry of another rank's repeats one of this rank's. If it has none, nothing changes."""

    def __init__(self, weight: Tensor, grad: Tensor, maximize: bool) -> None:
        super().__init__(whole(grad), maximize)
        rows, held = own_rows(weight, self._places[0])
        entries = torch.where(
            held, torch.arange(len(held), device=held.device), held.int().argmax()
        )
        self._places = tuple(line[entries] for line in (rows, *self._places[1:]))
        self.grad, self._holds_any = self.grad[entries], held.any()

    def read(self, table: Any) -> Tensor:
        return super().read(table.to_local())

    def write(self, table: Any, rows: Tensor) -> Tensor:
        return super().write(table.to_local(), torch.where(self._holds_any, rows, self.read(table)))


def _rows(weight: Any, grad: Tensor, maximize: bool) -> _Rows | None:
    """None if there is nothing to update."""
    if whole(grad)._nnz() == 0:
        return None
    if not is_dtensor(weight):
        return _Rows(grad, maximize)
    return _RowsOfShard(weight, grad, maximize) if weight.to_local().numel() else None


def _is_ours(grad: Tensor) -> bool:
    if not (grad.is_sparse and grad.device.type == "tpu" and grad.is_floating_point()):
        return False
    return type(whole(grad)) is Tensor and whole(grad).sparse_dim() > 0


def _divided(lists: tuple[list[Any], ...]) -> tuple[list[tuple[Any, ...]], list[list[Any]]]:
    """A tuple for each parameter that is updated here, and the lists of the others."""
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
            total = rows.write(squares, rows.read(squares) + rows.grad.square())
            change = rows.grad / (total.sqrt() + given["eps"])
            rows.write(weight, rows.read(weight) - rate * change)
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
            mean, square = rows.read(means), rows.read(squares)
            mean = rows.write(means, mean + (rows.grad - mean) * (1 - beta1))
            square = rows.write(squares, square + (rows.grad.square() - square) * (1 - beta2))
            rate = given["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
            rows.write(weight, rows.read(weight) - rate * (mean / (square.sqrt() + given["eps"])))
        return original(*others, **given)

    return sparse_adam
