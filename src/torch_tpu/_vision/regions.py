"""Pooling over regions of interest, as a sparse matrix from the pixels to the regions' bins.

A position-sensitive op has a group of channels for each bin, which count as pixels of their own.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Pair = Sequence[int]


@dataclasses.dataclass
class _Taps:
    """Along one axis: (sample, bin, tap)."""

    pixels: Tensor
    weights: Tensor


@dataclasses.dataclass
class _Pooling:
    """The matrix's entries, and the shapes of the images and of the pooled regions."""

    bins: Tensor
    pixels: Tensor
    weights: Tensor
    images: Sequence[int]
    pooled: Sequence[int]
    groups: int

    def rows_of(self, images: Tensor) -> Tensor:
        return images.unflatten(1, (self.pooled[1], self.groups)).movedim(1, -1).flatten(0, -2)

    def as_regions(self, rows: Tensor) -> Tensor:
        count, channels, *bins = self.pooled
        return rows.view(count, *bins, channels).movedim(-1, 1).contiguous()

    def _product(self, size: int, to: Tensor, origin: Tensor, rows: Tensor) -> Tensor:
        like = rows.new_empty(size, rows.size(1))
        result: Tensor = torch.ops.torch_tpu.sparse_product(like, to, origin, self.weights, rows)
        return result

    def forward(self, images: Tensor) -> Tensor:
        size = self.pooled[0] * self.pooled[2] * self.pooled[3]
        return self.as_regions(self._product(size, self.bins, self.pixels, self.rows_of(images)))

    def backward(self, grad: Tensor) -> Tensor:
        count, _, height, width = self.images
        size = count * self.groups * height * width
        rows = self._product(size, self.pixels, self.bins, grad.movedim(1, -1).flatten(0, -2))
        shaped = rows.view(count, self.groups, height, width, self.pooled[1])
        return shaped.movedim(-1, 1).reshape(self.images)


def _places(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def _corners(regions: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The first and the last, as (region, y and x)."""
    if regions.dim() != 2 or regions.size(1) != 5:
        raise RuntimeError(f"rois must have shape as Tensor[K, 5], got {tuple(regions.shape)}")
    scaled = regions.to(torch.promote_types(regions.dtype, torch.float32)) * scale
    return scaled[:, 1:3].flip(1), scaled[:, 3:5].flip(1)


def _samples(grids: Tensor, total: int | None) -> tuple[Tensor, list[Tensor]]:
    """For each point of each region's grid, the region, and its steps along y and x."""
    counts = grids[:, 0] * grids[:, 1]
    owner = torch.repeat_interleave(counts, output_size=total)
    place = _places(len(owner), owner) - (counts.cumsum(0, dtype=torch.int32) - counts)[owner]
    across = grids[owner, 1]
    return owner, [place // across, place % across]


def _pooling(
    images: Sequence[int], regions: Tensor, owner: Tensor, taps: list[_Taps], by_position: bool
) -> _Pooling:
    _, channels, height, width = images
    y, x = taps
    bins = y.pixels.size(1), x.pixels.size(1)
    groups = bins[0] * bins[1] if by_position else 1
    if channels % groups:
        raise RuntimeError("input channels must be a multiple of pooling height * pooling width")
    cell = _places(bins[0] * bins[1], owner).view(bins[0], 1, bins[1], 1)
    owner = owner.view(-1, 1, 1, 1, 1)
    plane = regions[:, 0].int()[owner] * groups + (cell if by_position else 0)
    pixels = (plane * height + y.pixels[..., None, None]) * width + x.pixels[:, None, None]
    weights = y.weights[..., None, None] * x.weights[:, None, None]
    entries = torch.broadcast_tensors(owner * cell.numel() + cell, pixels, weights)
    targets, pixels, weights = (each.flatten() for each in entries)
    pooled = (len(regions), channels // groups, *bins)
    return _Pooling(targets, pixels, weights, images, pooled, groups)


def _aligned(
    images: Sequence[int],
    regions: Tensor,
    scale: float,
    bins: Pair,
    ratio: int,
    centred: bool,
    by_position: bool = False,
) -> _Pooling:
    """The mean of bilinear samples. Without a `ratio`, there is about one for each pixel."""
    first, last = (corner - 0.5 * centred for corner in _corners(regions, scale))
    extent = last - first if centred else (last - first).clamp(min=1)
    if ratio > 0:
        grids = torch.full_like(extent, ratio, dtype=torch.int32)
    else:
        grids = torch.stack([-(-extent[:, i] // bins[i]) for i in range(2)], 1).clamp(min=0).int()
    owner, steps = _samples(grids, len(regions) * ratio**2 if ratio > 0 else None)
    taps = []
    for axis, size in enumerate(images[2:]):
        start, points = first[owner, axis, None], grids[owner, axis, None]
        step = extent[owner, axis, None] / bins[axis]
        at = (
            start + _places(bins[axis], owner) * step + (steps[axis][:, None] + 0.5) * step / points
        )
        share = ((at >= -1) & (at <= size)).to(at.dtype) / points
        at = at.clamp(0, size - 1)
        low, past = at.int(), at.frac()
        pixels = torch.stack([low, (low + 1).clamp(max=size - 1)], -1)
        taps.append(_Taps(pixels, torch.stack([1 - past, past], -1) * share[..., None]))
    return _pooling(images, regions, owner, taps, by_position)


def _covered(
    images: Sequence[int], regions: Tensor, scale: float, bins: Pair, by_position: bool, margin: int
) -> _Pooling:
    """The mean of the whole pixels in each bin, less the last `margin` of the image."""
    corners = _corners(regions, scale)
    first, last = ((x + 0.5 * x.sign()).trunc() for x in corners)
    extent = (last - first + (not by_position)).clamp(min=1)
    spans = []
    for axis, size in enumerate(images[2:]):
        # The quotient's last bit decides an edge, and a TPU's float32 division is approximate.
        step = (extent[:, axis, None].double() / bins[axis]).to(extent.dtype)
        edges = _places(bins[axis] + 1, regions) * step
        low, high = (
            (each + first[:, axis, None]).clamp(0, size - margin).int()
            for each in (edges[:, :-1].floor(), edges[:, 1:].ceil())
        )
        spans.append((low, high - low))
    owner, steps = _samples(torch.stack([sizes.amax(1) for _, sizes in spans], 1), None)
    taps = []
    for (low, sizes), step in zip(spans, steps, strict=True):
        inside = step[:, None] < sizes[owner]
        pixels = torch.where(inside, low[owner] + step[:, None], 0)
        weights = inside.to(extent.dtype) / sizes[owner].clamp(min=1)
        taps.append(_Taps(pixels[..., None], weights[..., None]))
    return _pooling(images, regions, owner, taps, by_position)


def _with_channel_map(pooled: Tensor) -> tuple[Tensor, Tensor]:
    channels = _places(pooled.shape[1:].numel(), pooled).view(pooled.shape[1:])
    return pooled, channels.expand_as(pooled).contiguous()


def roi_align(images: Tensor, regions: Tensor, scale: float, *rest: Any) -> Tensor:
    *bins, ratio, centred = rest
    return _aligned(images.shape, regions, scale, bins, ratio, centred).forward(images)


def _roi_align_backward(grad: Tensor, regions: Tensor, scale: float, *rest: Any) -> Tensor:
    return _aligned(rest[2:6], regions, scale, rest[:2], *rest[6:]).backward(grad)


def ps_roi_align(images: Tensor, regions: Tensor, scale: float, *rest: int) -> tuple[Tensor, ...]:
    pooling = _aligned(images.shape, regions, scale, rest[:2], rest[2], True, by_position=True)
    return _with_channel_map(pooling.forward(images))


def _ps_roi_align_backward(
    grad: Tensor, regions: Tensor, _channels: Tensor, scale: float, *rest: int
) -> Tensor:
    pooling = _aligned(rest[3:], regions, scale, rest[:2], rest[2], True, by_position=True)
    return pooling.backward(grad)


def ps_roi_pool(images: Tensor, regions: Tensor, scale: float, *bins: int) -> tuple[Tensor, ...]:
    """As on the CPU, it leaves out the image's last row and column, and its gradient does not."""
    return _with_channel_map(_covered(images.shape, regions, scale, bins, True, 1).forward(images))


def _ps_roi_pool_backward(
    grad: Tensor, regions: Tensor, _channels: Tensor, scale: float, *rest: int
) -> Tensor:
    return _covered(rest[2:], regions, scale, rest[:2], True, 0).backward(grad)


def roi_pool(images: Tensor, regions: Tensor, scale: float, *bins: int) -> tuple[Tensor, ...]:
    """Each bin's maximum and its first pixel, or 0 and -1 in an empty bin."""
    pooling = _covered(images.shape, regions, scale, bins, False, 0)
    area = images.size(2) * images.size(3)
    values = pooling.rows_of(images)[pooling.pixels]
    inside = pooling.weights[:, None] > 0
    at = pooling.bins[:, None].long().expand_as(values)
    shape = (len(regions) * bins[0] * bins[1], images.size(1))
    candidates = torch.where(inside & ~values.isnan(), values, -torch.inf)
    best = images.new_full(shape, -torch.inf).scatter_reduce(0, at, candidates, "amax")
    wins = inside & (values == best[pooling.bins])
    places = torch.where(wins, pooling.pixels[:, None] % area, area)
    first = places.new_full(shape, area).scatter_reduce(0, at, places, "amin")
    results = torch.where(first < area, best, 0), torch.where(first < area, first, -1)
    return tuple(map(pooling.as_regions, results))


def _roi_pool_backward(
    grad: Tensor, regions: Tensor, places: Tensor, _scale: float, *rest: int
) -> Tensor:
    count, channels, height, width = rest[2:]
    image = regions[:, 0].int().view(-1, 1, 1, 1)
    at = image, _places(channels, grad).view(-1, 1, 1), places
    sums = grad.new_zeros(count, channels, height * width)
    return sums.index_put(at, torch.where(places < 0, 0, grad), accumulate=True).view(rest[2:])


KERNELS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel
    for pair in (
        (roi_align, _roi_align_backward),
        (ps_roi_align, _ps_roi_align_backward),
        (roi_pool, _roi_pool_backward),
        (ps_roi_pool, _ps_roi_pool_backward),
    )
    for kernel in pair
}
