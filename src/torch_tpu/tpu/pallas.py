"""JAX functions and Pallas kernels as PyTorch ops."""

from collections.abc import Callable
from typing import Any

__all__ = ["jax_op"]


def jax_op(name: str | Callable[..., Any], function: Callable[..., Any] | None = None) -> Any:
    """Gives a function of tpu tensors whose StableHLO joins the program, with gradients from JAX.

    Use it as `jax_op(function)`, `jax_op(name, function)`, `@jax_op` or `@jax_op(name)`. Arguments
    that are not tensors must be hashable, and the function is traced for each of their values.
    """
    from torch_tpu._interop import jax_op

    if callable(name):
        return jax_op.wrap(getattr(name, "__name__", "a JAX function"), name)
    if function is None:
        return lambda decorated: jax_op.wrap(name, decorated)
    return jax_op.wrap(name, function)
