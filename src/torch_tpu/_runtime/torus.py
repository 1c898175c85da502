"""Arranges a slice's ranks into a mesh whose groups are neighbours on its torus."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor


def _grid(coords: Sequence[Sequence[int]]) -> Tensor | None:
    """The rank at each place, with a last axis for a chip's devices, if they fill a box."""
    lengths = [len(set(each)) for each in zip(*coords, strict=True)]
    ranks = sorted(range(len(coords)), key=lambda rank: tuple(coords[rank]))
    counts = {len(list(same)) for _, same in itertools.groupby(ranks, lambda rank: coords[rank])}
    if not lengths or [each * math.prod(lengths) for each in counts] != [len(coords)]:
        return None
    return torch.tensor(ranks, device="cpu").view(*lengths, -1)


def _block(size: int, left: Sequence[int], whole: Sequence[int]) -> list[int]:
    """How much a group of `size` takes of each axis, of which `left` is not taken yet.

    Whole axes are rings, with twice the links of a line. Otherwise it is nearly a cube.
    """
    on_a_chip = math.gcd(size, left[-1])
    divisors = [[n for n in range(1, each + 1) if each % n == 0] for each in left[:-1]]
    blocks = (x for x in itertools.product(*divisors) if on_a_chip * math.prod(x) == size)

    def badness(block: Sequence[int]) -> tuple[int, int, int]:
        lines = sum(1 < n < length for n, length in zip(block, whole, strict=False))
        return min(lines, 1), block.count(1), sum(block)

    return [*min(blocks, key=badness), on_a_chip]


def arranged(shape: Sequence[int], coords: Sequence[Sequence[int]]) -> Tensor | None:
    """The ranks of a mesh, whose later axes get the better links. `coords` has each rank's chip's.

    None if there is no such mesh in which ranks rise along every axis, as those of a group do.
    """
    grid = _grid(coords)
    if grid is None:
        return None
    left = list(grid.shape)
    blocks: list[list[int]] = []
    for size in reversed(shape):
        blocks.insert(0, _block(size, left, grid.shape))
        left = [length // taken for length, taken in zip(left, blocks[0], strict=True)]
    factors = grid.view([block[axis] for axis in range(grid.dim()) for block in blocks])
    order = torch.arange(factors.dim(), device="cpu").view(grid.dim(), -1).T.flatten()
    mesh = factors.permute(order.tolist()).reshape(tuple(shape))
    for axis, size in enumerate(shape):
        mesh = mesh.index_select(axis, mesh.movedim(axis, 0).reshape(size, -1)[:, 0].argsort())
    return mesh if all((mesh.diff(dim=axis) > 0).all() for axis in range(len(shape))) else None
