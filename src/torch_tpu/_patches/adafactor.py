"""Adafactor's update (Shazeer and Stern, 2018), with its two norms left on the device."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tpu._patches.registry import Function

_PLAIN = (Tensor, torch.nn.Parameter)


def _root_mean_square(x: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.linalg.vector_norm(x).to(wide) / math.sqrt(x.numel())


def _at_least(x: Tensor, floor: float) -> Tensor:
    """As Python's `max`, which gives the floor for NaN."""
    return torch.where(x > floor, x, floor)


def _second_moment(grad: Tensor, state: list[Any], rate: float, eps: float) -> Tensor:
    """Of a matrix, only the means of its rows and of its columns are kept."""
    rows, columns, whole = state
    if grad.dim() < 2:
        moment: Tensor = whole.lerp_(grad * grad, rate)
        return moment
    for means, axis in ((rows, -1), (columns, -2)):
        norms = torch.linalg.vector_norm(grad, dim=axis, keepdim=True)
        means.lerp_(norms.square() / grad.size(axis), rate)
    moment = (rows @ columns) / rows.mean(-2, keepdim=True).clamp(min=eps)
    return moment


def _update(weight: Tensor, grad: Tensor, state: list[Any], step: float, **given: Any) -> None:
    rate = min(given["lr"], 1 / math.sqrt(step))
    size = _at_least(_root_mean_square(weight), given["eps2"]) * rate
    if given["weight_decay"] != 0:
        weight.mul_(1 - given["lr"] * given["weight_decay"])
    eps = given["eps1"]
    moment = _second_moment(grad, state, step ** given["beta2_decay"], eps)
    direction = moment.clamp(min=eps * eps).rsqrt() * grad
    size = size / _at_least(_root_mean_square(direction) / given["d"], 1.0)
    weight.sub_(direction.to(size.dtype) * size)


def update_without_reads(original: Function) -> Function:
    def update(*lists: list[Any], **given: Any) -> Any:
        ordinary = (
            len(lists) == 6
            and lists[0]
            and all(type(x) in _PLAIN and x.device.type == "tpu" and x.numel() for x in lists[0])
            and all(step.is_cpu for step in lists[5])
            and not isinstance(given["lr"], Tensor)
            and not given["has_complex"]
            and given["grad_scale"] is given["found_inf"] is None
        )
        if not ordinary or torch.compiler.is_compiling():
            return original(*lists, **given)
        if given["eps1"] is None:
            given["eps1"] = torch.finfo(lists[0][0].dtype).eps
        for weight, grad, *state, step in zip(*lists, strict=True):
            _update(
                weight, -grad if given["maximize"] else grad, state, step.add_(1).item(), **given
            )
        return None

    return update
