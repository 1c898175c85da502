"""The hand-written JAX, given the algorithms that torch_tpu chooses for a TPU.

It shows how much of a difference comes from those, and how much from the rest of the translation.
It also pads a lone query to a tile, which libtpu prices as faster.
"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.runners import jax_models
from benchmarks.runners.jax_runner import Jax

BLOCK = 256
MOST_HELD_SCORES = 1 << 24
einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


def _blocks(queries: int, keys: int, causal: bool) -> Iterator[tuple[slice, int]]:
    """Runs of queries, and how many keys each sees."""
    for start in range(0, queries, BLOCK if causal else queries):
        yield (slice(start, start + BLOCK), start + BLOCK) if causal else (slice(0, None), keys)


def _scores(q: Array, k: Array, mask: Array | None, causal: bool) -> Array:
    scores = einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    if causal:
        mask = jnp.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], dtype=bool)
    return scores if mask is None else jnp.where(mask, scores, -jnp.inf)


def _forward(q: Array, k: Array, v: Array, mask: Array | None, causal: bool) -> tuple[Array, tuple]:
    outputs, normalisers = [], []
    for rows, keys in _blocks(q.shape[1], k.shape[1], causal):
        block = q[:, rows]
        size = block.shape[1]
        if size == 1:
            block = jnp.pad(block, ((0, 0), (0, 7), (0, 0), (0, 0)))
        scores = _scores(block, k[:, :keys], mask, causal)
        top = jnp.maximum(scores.max(-1, keepdims=True), -3e38)
        if scores.size > MOST_HELD_SCORES:
            block, top = lax.optimization_barrier((block, top))
            scores = _scores(block, k[:, :keys], mask, causal)
        with_ones = jnp.pad(v[:, :keys], ((0, 0), (0, 0), (0, 0), (0, 1)), constant_values=1)
        both = einsum("bhqk,bkhd->bhqd", jnp.exp(scores - top).astype(v.dtype), with_ones)
        outputs.append((both[..., :-1] / both[..., -1:])[:, :, :size].swapaxes(1, 2))
        normalisers.append(top + jnp.log(both[..., -1:]))
    y = jnp.concatenate(outputs, 1).astype(q.dtype)
    return y, (q, k, v, mask, y, jnp.concatenate(normalisers, 2))


def _backward(causal: bool, saved: tuple, grad: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, mask, y, normalisers = saved
    expected = (grad.astype(jnp.float32) * y).sum(-1).swapaxes(1, 2)[..., None]
    for_q, for_k, for_v = [], jnp.zeros(k.shape), jnp.zeros(v.shape)
    for rows, keys in _blocks(q.shape[1], k.shape[1], causal):
        weights = jnp.exp(_scores(q[:, rows], k[:, :keys], mask, causal) - normalisers[:, :, rows])
        for_weights = einsum("bqhd,bkhd->bhqk", grad[:, rows], v[:, :keys])
        for_scores = weights * (for_weights - expected[:, :, rows]) * q.shape[-1] ** -0.5
        for_scores, weights = for_scores.astype(q.dtype), weights.astype(q.dtype)
        unseen = ((0, 0), (0, k.shape[1] - keys), (0, 0), (0, 0))
        for_q.append(einsum("bhqk,bkhd->bqhd", for_scores, k[:, :keys]))
        for_k += jnp.pad(einsum("bhqk,bqhd->bkhd", for_scores, q[:, rows]), unseen)
        for_v += jnp.pad(einsum("bhqk,bqhd->bkhd", weights, grad[:, rows]), unseen)
    return (
        jnp.concatenate(for_q, 1).astype(q.dtype),
        for_k.astype(k.dtype),
        for_v.astype(v.dtype),
        None,
    )


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def attention(q: Array, k: Array, v: Array, mask: Array | None, causal: bool) -> Array:
    return _forward(q, k, v, mask, causal)[0]


attention.defvjp(_forward, _backward)


@jax.custom_jvp
def rounded_relu(x: Array) -> Array:
    return lax.optimization_barrier(jnp.maximum(x, 0).astype(jnp.bfloat16)).astype(x.dtype)


rounded_relu.defjvps(lambda tangent, y, _: jnp.where(y > 0, tangent, 0))


class JaxTuned(Jax):
    @classmethod
    def start_device(cls) -> None:
        jax_models.ALGORITHMS.attention = attention
        jax_models.ALGORITHMS.hidden_relu = rounded_relu
        super().start_device()


RUNNER = JaxTuned
