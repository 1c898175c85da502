"""Top-k and top-p, by a search for each row's threshold in place of a sort."""

import math

import torch
from torch import Tensor


def _for_each_row(value: float | Tensor, logits: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(logits.device, torch.float32).expand(len(logits))
    return logits.new_full((len(logits),), value)


def outside_top_k(logits: Tensor, k: int | Tensor) -> Tensor:
    """Of a float32 matrix. Those that equal the k-th largest stay."""
    others = logits.size(1) - _for_each_row(k, logits)
    least: Tensor = torch.ops.torch_tpu.weighted_quantile(logits, torch.ones_like(logits), others)
    return logits < least[:, None]


def outside_top_p(logits: Tensor, p: float | Tensor, fewest: int = 1) -> Tensor:
    """Of a float32 matrix. Among equal logits the earlier stay, as with `argmax`."""
    odds, spare = logits.softmax(1), _for_each_row(1 - p, logits)
    least: Tensor = torch.ops.torch_tpu.weighted_quantile(logits, odds, spare)[:, None]
    below, tied = logits < least, logits == least
    tied_from_here = (
        tied.sum(1, keepdim=True, dtype=torch.int32) + 1 - tied.cumsum(1, dtype=torch.int32)
    )
    so_far = odds.where(below, 0).sum(1, keepdim=True) + odds * tied_from_here
    outside = below | tied & (so_far <= spare[:, None])
    return outside.scatter(1, logits.topk(min(fewest, logits.size(1))).indices, False)


def truncate_logits(
    logits: Tensor, *, top_k: int | Tensor | None = None, top_p: float | Tensor | None = None
) -> Tensor:
    """`logits` with minus infinity outside the `top_k` largest of each row, and then outside the
    fewest whose probability reaches `top_p`. A tensor gives each row a setting of its own."""
    if logits.device.type != "tpu" or logits.dim() == 0 or not logits.is_floating_point():
        raise ValueError("expected floating-point logits on a tpu device, with at least one axis")
    if not isinstance(top_k, Tensor | None) and top_k < 1:
        raise ValueError(f"top_k must be at least 1, but is {top_k}")
    if not isinstance(top_p, Tensor | None) and not 0 <= top_p <= 1:
        raise ValueError(f"top_p must be between 0 and 1, but is {top_p}")
    if logits.numel() == 0:
        return logits.clone()
    rows = logits.reshape(-1, logits.size(-1))
    for setting, outside in ((top_k, outside_top_k), (top_p, outside_top_p)):
        if setting is not None:
            each = setting.flatten() if isinstance(setting, Tensor) else setting
            rows = rows.masked_fill(outside(rows.detach().float(), each), -math.inf)  # type: ignore[arg-type]
    return rows.view(logits.shape)
