"""Megablox's grouped products, for the calls that csrc/ops/linalg/megablox.cpp makes."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

Request = dict[str, Any]


def _in_tiles(request: Request, x: Array) -> Array:
    return jnp.pad(x, [(0, -len(x) % request["blocks"][0]), (0, 0)])


def _sizes(ends: Array, rows: int) -> Array:
    """Whatever the offsets are, the kernel stays within its arrays."""
    return jnp.diff(lax.cummax(jnp.clip(ends, 0, rows)), prepend=0)


def _zeroed_from(first: Array, x: Array, tile: int) -> Array:
    """The kernel leaves the rows of no group unwritten. Mostly there are none, and so no trips."""

    def zero_one(index: Array, x: Array) -> Array:
        kept = index * tile + jnp.arange(tile)[:, None] < first
        rows = jnp.where(kept, lax.dynamic_slice_in_dim(x, index * tile, tile), 0)
        return lax.dynamic_update_slice_in_dim(x, rows, index * tile, 0)

    return lax.fori_loop(first // tile, len(x) // tile, zero_one, x)


def by_rows(
    request: Request, x: Array, weights: Array, ends: Array, transposed: bool = False
) -> Array:
    sizes = _sizes(ends, len(x))
    product = gmm(
        _in_tiles(request, x),
        weights,
        sizes,
        request["results"][0].dtype,
        tuple(request["blocks"]),
        transpose_rhs=transposed,
        interpret=request["interpret"],
    )
    return _zeroed_from(sizes.sum(), product, request["blocks"][0])[: len(x)]


def by_shared_axis(request: Request, left: Array, right: Array, ends: Array) -> Array:
    """Both have a row for each place that is summed over."""
    return tgmm(
        _in_tiles(request, left).T,
        _in_tiles(request, right),
        _sizes(ends, len(left)),
        request["results"][0].dtype,
        tuple(request["blocks"]),
        interpret=request["interpret"],
    )
