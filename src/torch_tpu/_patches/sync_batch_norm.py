"""Batch norm over all ranks' samples, with no read, so that its step stays one program."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_tpu._patches.registry import Function


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, x.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradients[0], ctx.group), None


def _normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    momentum: float,
    group: Any,
) -> Tensor:
    """Ranks may have any numbers of samples, or none."""
    wide = x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))
    samples = list(range(x.dim() - 1))
    own = wide.new_full([1], wide.shape[:-1].numel())
    sums = _Sum.apply(torch.cat([wide.sum(samples), own]), group)
    count, is_empty = sums[-1].detach().clamp(min=1), sums[-1] == 0
    mean = sums[:-1] / count
    centred = wide - mean
    squares = _Sum.apply(centred.square().sum(samples), group)
    with torch.no_grad():
        for running, now in [(running_mean, mean), (running_var, squares / (count - 1))]:
            if running is not None:
                moved = running * (1 - momentum) + now * momentum
                running.copy_(torch.where(is_empty, running, moved))
    scale = (squares / count + eps).rsqrt()
    y = centred * (scale if weight is None else scale * weight)
    return (y if bias is None else y + bias).to(x.dtype).movedim(-1, 1)


def sum_without_reading(apply: Function) -> Function:
    def apply_on_any_device(x: Tensor, *others: Any) -> Any:
        return _normalize(x, *others[:7]) if x.device.type == "tpu" else apply(x, *others)

    return apply_on_any_device
