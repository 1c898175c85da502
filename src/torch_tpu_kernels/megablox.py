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
    # It does not write the rows that belong to no group.
    return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), product[: len(x)], 0)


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
