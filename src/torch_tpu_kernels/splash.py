"""Splash attention, for the calls that csrc/ops/attention/splash.cpp makes.

Arrays are (batch, head, position, feature), and the queries are scaled already. The kernel's own
gradient keeps its residuals to itself, so its two halves are called apart.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as kernels
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask_info as tables

Request = dict[str, Any]


def _in_blocks(x: Array, axis: int, block: int) -> Array:
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, -x.shape[axis] % block)
    return jnp.pad(x, padding)


class _Call:
    """The operands in whole blocks, and the mask as the kernel takes it."""

    def __init__(self, request: Request, q: Array, k: Array, v: Array, *ids: Array) -> None:
        self.before, self.after = request["before"], request["after"]
        self.rows, self.columns, self.computed = request["blocks"]
        self.queries, self.keys = q.shape[2], k.shape[2]
        self.q = _in_blocks(q, 2, self.rows)
        self.k, self.v = (_in_blocks(x, 2, self.columns) for x in (k, v))
        self.shape = self.q.shape[2], self.k.shape[2]

        has_ids = request["has_ids"] or request.get("is_padded", False)
        last_seen = self.shape[1] - 1 if self.after is None else self.queries - 1 + self.after
        self.ids = None
        if has_ids or min(last_seen, self.shape[1] - 1) >= self.keys:
            blocks = self.rows, self.columns
            self.ids = kernels.SegmentIds(*map(_in_blocks, ids, (1, 1), blocks))
        self.may_be_blind = has_ids or not self._each_query_sees_a_key()
        self.options = {
            "is_mqa": False,
            "mask_value": kernels.DEFAULT_MASK_VALUE,
            "mask_function": self._mask_function(),
            "attn_logits_soft_cap": request["cap"] or None,
            "interpret": request["interpret"],
        }

    def _reaches(self) -> tuple[float, float]:
        before, after = (np.inf if each is None else each for each in (self.before, self.after))
        return before, after

    def _each_query_sees_a_key(self) -> bool:
        before, after = self._reaches()
        return after >= 0 and before + after >= 0 and self.queries - before <= self.keys

    def _mask_function(self) -> Any:
        if self.before is not None:
            return masks.LocalMask(self.shape, (self.before, self.after), 0).mask_function
        return (
            None if self.after is None else masks.CausalMask(self.shape, self.after).mask_function
        )

    def mask_info(self, process: Any, **options: bool) -> tables.MaskInfo:
        """JAX would look at every score, so it gets a miniature with two entries for each block."""
        before, after = self._reaches()
        first_query = np.arange(0, self.shape[0], self.rows)[:, None]
        first_key = np.arange(0, self.shape[1], self.columns)
        least = first_key - (first_query + self.rows - 1)
        most = first_key + self.columns - 1 - first_query
        some = (most >= -before) & (least <= after)
        some[0, 0] |= not some.any()  # it takes no empty grid
        every = (least >= -before) & (most <= after)
        miniature = masks.NumpyMask(np.stack([some, every], -1).reshape(len(first_query), -1))
        info, _ = process(masks.MultiHeadMask([miniature]), (1, 2), **options)
        is_masked = self.options["mask_function"] is not None
        places = jnp.arange(self.shape[0], dtype=jnp.int32) if is_masked else None
        return info._replace(mask_next=None, partial_mask_blocks=None, q_sequence=places)


def attention(request: Request, *operands: Array) -> tuple[Array, Array]:
    """The output, and the logarithms of the softmax's denominators."""
    call = _Call(request, *operands)
    with_normalizers = bool(request["wanted"][1]) or call.may_be_blind
    kernel = kernels.SplashAttentionKernel(
        call.mask_info(tables.process_mask),
        None,
        None,
        block_sizes=kernels.BlockSizes(call.rows, call.columns, call.computed),
        save_residuals=with_normalizers,
        residual_checkpoint_name=None,
        **call.options,
    )
    found: Any = jax.vmap(kernel)(call.q, call.k, call.v, call.ids)
    output, (normalizers,) = found if with_normalizers else (found, [jnp.zeros(found.shape[:3])])
    if call.may_be_blind:
        # A masked score is a finite number, so a query that sees no key gets their mean, or NaN.
        blind = normalizers < kernels.DEFAULT_MASK_VALUE / 2
        output = jnp.where(blind[..., None], 0, output)
        normalizers = jnp.where(blind, -jnp.inf, normalizers)
    return output[:, :, : call.queries], normalizers[:, :, : call.queries]


def attention_backward(request: Request, *operands: Array) -> tuple[Array, Array, Array]:
    call = _Call(request, *operands[:5])
    grad, normalizers, expected = (_in_blocks(x, 2, call.rows) for x in operands[5:])
    fused = request["fused"]
    layout = kernels.QKVLayout.HEAD_DIM_MINOR
    options: Any = dict.fromkeys(["q_layout", "k_layout", "v_layout"], layout)
    options |= {"bq": call.rows, "bkv": call.columns, **call.options}

    def of_one_sequence(*arrays: Any) -> tuple[Array, Array, Array]:
        dq, dk, dv = kernels._splash_attention_bwd_dkv(
            *arrays,
            bkv_compute=call.computed,
            mask_info=call.mask_info(tables.process_mask_dkv, shrink_grid=not fused),
            use_fused_bwd_kernel=fused,
            **options,
        )
        if not fused:
            info = call.mask_info(tables.process_mask)
            dq = kernels._splash_attention_bwd_dq(*arrays, mask_info=info, **options)
        return dq, dk, dv

    sinks = None
    dq, dk, dv = jax.vmap(of_one_sequence)(
        call.q, call.k, call.v, call.ids, sinks, normalizers, grad, expected
    )
    return dq[:, :, : call.queries], dk[:, :, : call.keys], dv[:, :, : call.keys]
