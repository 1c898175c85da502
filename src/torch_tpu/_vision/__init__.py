"""The device's kernels for torchvision's ops, which exist once that is imported."""

import torch
from torch import Tensor

from torch_tpu._vision import deformable, regions

_library = torch.library.Library("torchvision", "IMPL")


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    if boxes.dim() != 2 or boxes.size(1) != 4 or scores.shape != boxes.shape[:1]:
        raise RuntimeError(
            f"expected boxes of shape (N, 4) and N scores, got {boxes.shape} and {scores.shape}"
        )
    order = scores.argsort(descending=True, stable=True)
    return order[torch.ops.torch_tpu.unsuppressed(boxes[order], threshold)]


def register() -> None:
    for name, kernel in {"nms": nms, **regions.KERNELS}.items():
        if hasattr(torch.ops.torchvision, name):
            _library.impl(name, kernel, "PrivateUse1")
    if hasattr(torch.ops.torchvision, "deform_conv2d"):
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            _library.impl("deform_conv2d", deformable.convolve, key)
