"""A JAX function as a differentiable PyTorch op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_tpu._interop import jax_tracing, modules
from torch_tpu._interop.dtypes import numpy_dtype, torch_dtype
from torch_tpu._interop.jax_tracing import jax

Tensors = Sequence[torch.Tensor]


class _Traced:
    """A function of arrays alone, for one signature, and its gradient for those `wanted`."""

    def __init__(
        self, name: str, function: Callable[..., Any], inputs: Tensors, wanted: Sequence[int]
    ) -> None:
        self._name, self._function, self.wanted = name, function, wanted
        self._wide = any(x.dtype in (torch.float64, torch.complex128) for x in inputs)
        with jax_tracing.tracing(True, self._wide):
            dtypes = [jax.dtypes.canonicalize_dtype(numpy_dtype(x.dtype)) for x in inputs]
        self.dtypes = [torch_dtype(dtype) for dtype in dtypes]
        types = [
            jax.ShapeDtypeStruct(tuple(map(int, x.shape)), dtype)
            for x, dtype in zip(inputs, dtypes, strict=True)
        ]
        self.structure: Any = None  # of the outputs
        self._pullbacks: dict[bool, Any] = {}
        self.forward, self._results = jax_tracing.register(
            name, lambda interpret: functools.partial(self._forward, interpret), types, self._wide
        )

    def _forward(self, interpret: bool, *inputs: Any) -> list[Any]:
        """The outputs, and then what the gradient needs."""

        def of_wanted(*chosen: Any) -> tuple[list[Any], list[Any]]:
            given = dict(zip(self.wanted, chosen, strict=True))
            result = self._function(*(given.get(i, x) for i, x in enumerate(inputs)))
            outputs, self.structure = jax.tree.flatten(result)
            outputs = [jax.numpy.asarray(y) for y in outputs]
            inexact = (jax.numpy.issubdtype(y.dtype, jax.numpy.inexact) for y in outputs)
            self.differentiable = [i for i, flag in enumerate(inexact) if flag]
            return [outputs[i] for i in self.differentiable], outputs

        if not self.wanted:
            return of_wanted()[1]
        _, pullback, outputs = jax.vjp(of_wanted, *(inputs[i] for i in self.wanted), has_aux=True)
        residuals, self._pullbacks[interpret] = jax.tree.flatten(pullback)
        return [*outputs, *map(jax.numpy.asarray, residuals)]

    def _backward(self, interpret: bool, *arrays: Any) -> list[Any]:
        count = len(self.differentiable)
        pullback = jax.tree.unflatten(self._pullbacks[interpret], arrays[count:])
        # PyTorch's gradient of a complex function is the conjugate of JAX's.
        return [x.conj() for x in pullback([y.conj() for y in arrays[:count]])]

    @functools.cached_property
    def backward(self) -> modules.Module:
        types = [self._results[i] for i in self.differentiable]
        types += self._results[self.structure.num_leaves :]
        return jax_tracing.register(
            f"the gradient of {self._name}",
            lambda interpret: functools.partial(self._backward, interpret),
            [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types],
            self._wide,
        )[0]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: _Traced, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = modules.call(traced.forward, inputs, inputs[0].device)
        ctx.traced, count = traced, traced.structure.num_leaves
        ctx.save_for_backward(*results[count:])
        return tuple(results[:count])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        traced = ctx.traced
        inputs = [*(outer[i] for i in traced.differentiable), *ctx.saved_tensors]
        results = modules.call(traced.backward, inputs, outer[0].device)
        found = dict(zip(traced.wanted, results, strict=True))
        return None, *map(found.get, range(len(traced.dtypes)))


def _narrowed(name: str, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if x.dtype == dtype:
        return x
    narrow = x.to(dtype)
    torch._assert_async((narrow == x).all(), f"{name} got an integer that does not fit {dtype}")
    return narrow


def wrap(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.lru_cache(256)
    def slot(_signature: object) -> list[_Traced]:
        return []

    @functools.wraps(function)
    def op(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        inputs = [x for x in leaves if isinstance(x, torch.Tensor)]
        if not inputs or any(x.device.type != "tpu" for x in inputs):
            devices = [str(x.device) for x in inputs]
            raise ValueError(f"{name} takes tensors on a tpu device, but got {devices or 'none'}")
        is_array = [isinstance(x, torch.Tensor) for x in leaves]
        others = [None if flag else _plain(x) for x, flag in zip(leaves, is_array, strict=True)]

        def of_arrays(*arrays: Any) -> Any:
            rest = iter(arrays)
            given = [next(rest) if flag else x for x, flag in zip(others, is_array, strict=True)]
            positional, named = pytree.tree_unflatten(given, structure)
            return function(*positional, **named)

        wanted = tuple(
            i for i, x in enumerate(inputs) if x.requires_grad and torch.is_grad_enabled()
        )
        types = tuple((x.dtype, *map(int, x.shape)) for x in inputs)
        found = slot((structure, *is_array, *((type(x), x) for x in others), types, wanted))
        if not found:
            found.append(_Traced(name, of_arrays, inputs, wanted))
        traced = found[0]
        inputs = [_narrowed(name, x, dtype) for x, dtype in zip(inputs, traced.dtypes, strict=True)]
        return jax.tree.unflatten(traced.structure, _Differentiable.apply(traced, *inputs))

    # Dynamo must not look inside JAX. AOTAutograd then finds only the calls of the modules.
    return torch.compiler.allow_in_graph(op)


def _plain(value: Any) -> Any:
    """A number that torch.compile has made symbolic is fixed again."""
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value
