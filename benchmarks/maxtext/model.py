"""What one chip computes of a decoder, from whole weights in bfloat16."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from benchmarks.maxtext.runs import Run

Weights = dict[str, Any]
#: Is shown each array that a run may keep, and gives the one to go on with.
Keep = Callable[[str, Array], Array]


def layer_shapes(run: Run) -> dict[str, tuple[int, ...]]:
    experts = (run.experts,) if run.experts > 1 else ()
    shapes: dict[str, tuple[int, ...]] = {
        "first_norm": (run.width,),
        "query": (run.width, run.heads, run.head_width),
        "key": (run.width, run.key_heads, run.head_width),
        "value": (run.width, run.key_heads, run.head_width),
        "output": (run.width, run.heads, run.head_width),
        "second_norm": (run.width,),
        **dict.fromkeys(["gate", "up", "down"], (run.width, *experts, run.hidden)),
    }
    return shapes | ({"router": (run.width, run.experts)} if experts else {})


def outer_shapes(run: Run) -> dict[str, tuple[int, ...]]:
    table = run.width, run.vocabulary
    return {"embedding": table, "norm": (run.width,), "logits": table}


def _norm(x: Array, scale: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * scale


def _rotate(x: Array) -> Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 5e5 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _attend(run: Run, *operands: Array) -> Array:
    second_kernel = {"block_q_dq": run.query_block, "block_kv_dq": run.key_block}
    blocks = splash.BlockSizes(
        *(run.query_block, run.key_block, run.key_block) * 2,
        use_fused_bwd_kernel=run.fused_gradient,
        **({} if run.fused_gradient else second_kernel),  # type: ignore[arg-type]
    )
    mask = splash.MultiHeadMask([splash.CausalMask((run.length, run.length))] * run.heads)
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks)
    # MaxText packs its sequences, and gives the kernel their ids for synthetic data too.
    ids = jnp.ones(operands[0].shape[:2], jnp.int32)
    by_head = (x.swapaxes(1, 2) for x in operands)
    return jax.vmap(kernel)(*by_head, splash.SegmentIds(ids, ids)).swapaxes(1, 2)


def _dense(w: Weights, x: Array) -> Array:
    return (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"].T


def _routed(run: Run, w: Weights, x: Array) -> Array:
    """Tokens go to their experts' slots and back by products with masks, as in GShard."""
    slots = int(run.length * run.chosen_experts / run.experts * run.capacity_factor)
    scores, chosen = lax.top_k(x @ w["router"], run.chosen_experts)
    picks = jax.nn.one_hot(chosen, run.experts, dtype=jnp.int32)
    shares = jax.nn.softmax(scores.astype(jnp.float32)).astype(x.dtype)
    wanted = picks.sum(2)
    slot = wanted * wanted.cumsum(1) - 1  # -1 and any past the last match no slot
    there = jax.nn.one_hot(slot, slots, dtype=x.dtype)
    back = there * (picks * shares[..., None]).sum(2)[..., None]
    rows = jnp.einsum("btes,btw->ebsw", there, x)
    gate, up = (jnp.einsum("ebsw,weh->ebsh", rows, w[name]) for name in ("gate", "up"))
    rows = jnp.einsum("ebsh,weh->ebsw", jax.nn.silu(gate) * up, w["down"])
    return jnp.einsum("btes,ebsw->btw", back, rows)


def layer(run: Run, keep: Keep, w: Weights, x: Array) -> Array:
    y = _norm(keep("input", x), w["first_norm"])
    q, k, v = (jnp.einsum("btw,whd->bthd", y, w[name]) for name in ("query", "key", "value"))
    y = _attend(run, keep("query", _rotate(q)), keep("key", _rotate(k)), keep("value", v))
    x += keep("attended", jnp.einsum("bthd,whd->btw", y, w["output"]))
    y = _norm(x, w["second_norm"])
    return x + (_routed(run, w, y) if run.experts > 1 else _dense(w, y))


def embed(table: Array, tokens: Array) -> Array:
    """By a product, as `use_iota_embed` asks."""
    return jax.nn.one_hot(tokens, table.shape[1], dtype=table.dtype) @ table.T


def loss(w: Weights, x: Array, targets: Array) -> Array:
    logits = (_norm(x, w["norm"]) @ w["logits"]).astype(jnp.float32)
    picked = (logits * jax.nn.one_hot(targets, logits.shape[-1])).sum(-1)
    return (jax.nn.logsumexp(logits, -1) - picked).mean()
