"""The JAX program behind each published timing, as StableHLO for a TPU."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from benchmarks.calibration import other_programs
from benchmarks.calibration.timings import Timing
from torch_tpu._chip_model.kernels import AS_TOKAMAX

Function = Callable[..., Any]


@jax.custom_jvp
def _softmax(scores: Array) -> Array:
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weights, change = _softmax(*primals), tangents[0]
    return weights, weights * (change - (weights * change).sum(-1, keepdims=True))


def _attention(causal: bool, q: Array, k: Array, v: Array) -> Array:
    if (group := q.shape[2] // k.shape[2]) > 1:
        k, v = jnp.repeat(k, group, axis=2), jnp.repeat(v, group, axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    scores /= math.sqrt(q.shape[-1])
    if causal:
        scores = jnp.where(jnp.tri(q.shape[1], k.shape[1], dtype=bool), scores, -1e30)
    return jnp.einsum("bhqk,bkhd->bqhd", _softmax(scores).astype(v.dtype), v)


def _splash(timing: Timing) -> Function:
    _, tokens, heads, _ = timing.shapes[0]
    blocks: dict[str, Any] = dict(timing.blocks)
    if "block_q_dkv" in blocks:
        blocks |= {"block_q": 512, "block_kv": 512, "use_fused_bwd_kernel": True}
    mask = (splash.CausalMask if timing.causal else splash.FullMask)((tokens, tokens))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=splash.BlockSizes(**blocks)
    )

    def attention(q: Array, k: Array, v: Array) -> Array:
        by_head = (x.swapaxes(1, 2) for x in (q / math.sqrt(q.shape[-1]), k, v))
        return jax.vmap(kernel)(*by_head).swapaxes(1, 2)

    return attention


def _gradient(forward: Function, q: Array, k: Array, v: Array, change: Array) -> Any:
    return jax.vjp(forward, q, k, v)[1](change)


def _gradient_from(forward: Function, arrays: list[Any], kept: list[Array], change: Array) -> Any:
    """From what a forward pass kept. The tables of its mask stay constants."""
    _, backward = jax.vjp(forward, *(jnp.zeros(x.shape, x.dtype) for x in arrays))
    traced, structure = jax.tree.flatten(backward)
    leaves = [
        given if jnp.issubdtype(given.dtype, jnp.floating) else table
        for given, table in zip(kept, traced, strict=True)
    ]
    return jax.tree.unflatten(structure, leaves)(change)


def _gated_linear_unit(x: Array, weights: Array) -> Array:
    both = jnp.tensordot(x, weights, 1).reshape(*x.shape[:-1], -1).astype(jnp.float32)
    gate, value = jnp.split(both, 2, axis=-1)
    return (jax.nn.sigmoid(gate) * value).astype(x.dtype)


def _linear_cross_entropy(x: Array, weights: Array, labels: Array) -> tuple[Array, Array]:
    logits = x @ weights
    chosen = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    return -(chosen * jax.nn.log_softmax(logits)).sum(-1).mean(), jax.nn.logsumexp(logits, -1)


def _call(timing: Timing) -> tuple[Function, list[Any]]:
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in timing.shapes]
    is_kernel = timing.implementation == "kernel"
    if timing.op == "matmul":
        return jnp.matmul, arrays
    if timing.op == "gated_linear_unit":
        return _gated_linear_unit, arrays
    if timing.op == "linear_cross_entropy":
        labels = jax.ShapeDtypeStruct(timing.shapes[0][:1], jnp.int32)
        return _linear_cross_entropy, [*arrays, labels]
    if timing.op == "grouped_matmul":
        sizes = jax.ShapeDtypeStruct(timing.shapes[1][:1], jnp.int32)
        tiling = tuple(timing.blocks.values())
        kernel = partial(megablox.gmm, preferred_element_type=jnp.bfloat16, tiling=tiling)
        return kernel if is_kernel else jax.lax.ragged_dot, [*arrays, sizes]
    forward = _splash(timing) if is_kernel else partial(_attention, timing.causal)
    if timing.op == "attention":
        return forward, arrays
    change = jax.eval_shape(forward, *arrays)
    if not is_kernel:
        return partial(_gradient, forward), [*arrays, change]
    kept = jax.tree.leaves(jax.eval_shape(lambda *xs: jax.vjp(forward, *xs)[1], *arrays))
    return partial(_gradient_from, forward, arrays), [kept, change]


def stablehlo(timing: Timing) -> str:
    function, arguments = (other_programs.call if timing.source else _call)(timing)
    # Ragged paged attention asks which chip it is for.
    device = AbstractDevice("TPU v6 lite", 1, "tpu")
    mesh = AbstractMesh((1,), ("chips",), abstract_device=device)
    with (
        use_abstract_mesh(mesh) if timing.op == "ragged_paged_kernel" else nullcontext(),
        nullcontext() if timing.source else set_xla_metadata(**{AS_TOKAMAX: True}),
    ):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
