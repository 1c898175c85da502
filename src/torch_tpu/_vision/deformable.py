"""Deformable convolution (Dai et al., 2017), of ops that autograd differentiates."""

import itertools

import torch
from torch import Tensor


def _sample(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Bilinear, with zeros outside. `images` is (image, height, width, channel)."""
    count, height, width, _ = images.shape
    pixels = images.flatten(0, 2)
    first = torch.arange(count, dtype=torch.int32, device=y.device).view(-1, 1, 1, 1, 1) * height
    total = images.new_zeros(())
    for down, right in itertools.product((0, 1), repeat=2):
        row, column = y.detach().floor() + down, x.detach().floor() + right
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        share = (y - row + 1 if down else row + 1 - y) * (
            x - column + 1 if right else column + 1 - x
        )
        found = pixels[torch.where(inside, (first + row.int()) * width + column.int(), 0)]
        total = total + torch.where(inside[..., None], found * share[..., None], 0)
    return total


def convolve(
    images: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: int
) -> Tensor:
    stride, padding, dilation = settings[0:2], settings[2:4], settings[4:6]
    groups, offset_groups, has_mask = settings[6:]
    count, channels, *size = images.shape
    kernel = weight.shape[2:]
    wide = torch.promote_types(offset.dtype, torch.float32)
    outputs, places = [], []
    for axis in range(2):
        reach = dilation[axis] * (kernel[axis] - 1) + 1
        outputs.append((size[axis] + 2 * padding[axis] - reach) // stride[axis] + 1)
        taps = torch.arange(kernel[axis], dtype=wide, device=images.device) * dilation[axis]
        starts = torch.arange(outputs[axis], dtype=wide, device=images.device) * stride[axis]
        places.append(taps[:, None] + starts - padding[axis])
    expected = (count, 2 * offset_groups * kernel.numel(), *outputs)
    if offset.shape != expected or channels != weight.size(1) * groups:
        raise RuntimeError(
            f"deform_conv2d: expected offsets of shape {expected} and {weight.size(1) * groups} "
            f"channels, got {tuple(offset.shape)} and {channels}"
        )
    shifts = offset.reshape(count * offset_groups, *kernel, 2, *outputs)
    grouped = images.reshape(count * offset_groups, channels // offset_groups, *size)
    patches = _sample(
        grouped.movedim(1, -1),
        shifts[:, :, :, 0] + places[0][:, None, :, None],
        shifts[:, :, :, 1] + places[1][:, None, :],
    )
    if has_mask:
        patches = patches * mask.reshape(*patches.shape[:-1], 1)
    terms = weight[0].numel()
    columns = patches.movedim(-1, 1).reshape(count, groups, terms, outputs[0] * outputs[1])
    products = weight.reshape(groups, -1, terms) @ columns.to(weight.dtype)
    return products.reshape(count, len(weight), *outputs) + bias.to(products.dtype)[:, None, None]
