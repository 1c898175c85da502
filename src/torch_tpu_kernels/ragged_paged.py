"""JAX's ragged paged attention, for the call that csrc/ops/attention/ragged_paged.cpp makes."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas
from jax.experimental.pallas import tpu as pallas_tpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel
from jax.experimental.xla_metadata import set_xla_metadata

Request = dict[str, Any]


def _store(ref: Any, value: Array, mask: Array) -> None:
    ref[...] = jnp.where(mask, value, ref[...])


@contextlib.contextmanager
def _interpreted() -> Iterator[None]:
    """The kernel has no such option. The interpreter can neither reshape a reference, nor store to
    a part of one under a mask."""
    copies: Any = kernel.MultiPageAsyncCopyDescriptor
    wait, call = copies.wait, functools.partial(pallas.pallas_call, interpret=True)
    with (
        mock.patch.object(copies, "wait", lambda self: wait(self)[...]),
        mock.patch.object(pallas, "pallas_call", call),
        mock.patch.object(pallas_tpu, "store", _store),
    ):
        yield


def _for_a_chip(request: Request) -> contextlib.AbstractContextManager[Any]:
    """Its lowering asks which chip it is for."""
    chip = jax.sharding.AbstractDevice(request["device_kind"], 1, "tpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip))


def _sequences(
    request: Request, page: int, queries: Array, keys: Array, table: Array
) -> tuple[Array, ...]:
    """As the kernel takes them. It starts a copy for each, and for a first even if there is none,
    and waits only for those of sequences with keys."""
    if (window := request["window"]) is not None:
        # It would read the pages before the window too.
        skipped = jnp.maximum(keys - queries - (window - 1), 0) // page
        columns = jnp.minimum(skipped[:, None] + jnp.arange(table.shape[1]), table.shape[1] - 1)
        keys, table = keys - skipped * page, jnp.take_along_axis(table, columns, 1, mode="clip")
    used = queries > 0
    count = jnp.maximum(used.sum(), 1)
    places = jnp.arange(len(used))
    order = (jnp.cumsum(used) <= places[:, None]).sum(1) % len(used)
    queries = jnp.where(places < count, jnp.maximum(queries[order], 1), 0)
    starts = jnp.cumsum(jnp.pad(queries, (1, 0)))
    return jnp.maximum(keys[order], 1), table[order], starts, count[None]


def paged_attention(
    request: Request, query: Array, pages: Array, queries: Array, keys: Array, table: Array
) -> Array:
    rows, pages_at_once = request["blocks"]
    padded = jnp.pad(query, [(0, -len(query) % rows), (0, 0), (0, 0)])
    # A scale is what makes it convert 8-bit pages.
    unit = 1.0 if pages.dtype != query.dtype else None
    if request["interpret"]:  # which cannot take the bits of a reference apart
        padded, pages = padded.astype(jnp.float32), pages.astype(jnp.float32)
    sequences = _sequences(request, pages.shape[1], queries, keys, table)
    way = _interpreted() if request["interpret"] else _for_a_chip(request)
    with way, set_xla_metadata(paged_blocks=f"{rows} {pages_at_once} {request['window'] or 0}"):
        output = inspect.unwrap(kernel.ragged_paged_attention)(  # with no cache of traces
            padded,
            pages,
            *sequences,
            sm_scale=float(request["scale"]),
            sliding_window=request["window"],
            soft_cap=request["cap"] or None,
            k_scale=unit,
            v_scale=unit,
            num_kv_pages_per_block=pages_at_once,
            num_queries_per_block=rows,
        )
    # It leaves the rows of no sequence unwritten.
    is_written = jnp.arange(len(query))[:, None, None] < queries.sum()
    return jnp.where(is_written, output[: len(query)], 0).astype(query.dtype)
