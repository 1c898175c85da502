"""Runs each op beside the CPU."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tpu import _C
from torch_tpu._runtime import observers

_NOT_COMPUTED = re.compile(r"aten::(.*empty|resize|set_|_to_copy|_?copy_|lift|_local_scalar)|c10d")
# Their later results are for the gradient or are positions, and may rightly differ.
_FIRST_ONLY = re.compile(
    r"(norm|bag|loss.*|indices|attention.*|sort|topk|max|min|median|mode|value)$"
)
# Their results are not unique.
_NOT_COMPARED = re.compile(r"svd|eig|qr|ctc_loss_backward|bag_backward|aten::(_fused_sdp|record)")
_TOLERANCES = {1: 0.15, 2: 3e-2, 4: 1e-4, 8: 1e-9}


class CheckError(RuntimeError):
    """An op made a NaN, or gave other values than the CPU does."""


def _tensors(values: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _on_host(values: Any) -> Any:
    values = tree_map_only(torch.device, lambda _: torch.device("cpu"), values)
    return tree_map_only(torch.Tensor, lambda x: x.detach().to("cpu", copy=True), values)


def _has_nan(values: Any) -> bool:
    leaves = tree_leaves(values)
    return any(bool((x != x).any()) if isinstance(x, torch.Tensor) else x != x for x in leaves)


def _written(op: Any, args: Any, kwargs: Any) -> list[Any]:
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    return [
        given.get(x.name) for x in op._schema.arguments if x.alias_info and x.alias_info.is_write
    ]


def _reference(op: Any, args: Any, kwargs: Any) -> Any:
    """None if the CPU has nothing to compare with."""
    if op is torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default:
        if args[4:5] not in ((), (0,)):
            return None
        attend: Any = torch.nn.functional.scaled_dot_product_attention
        return attend(*args[:6], scale=kwargs.get("scale"), enable_gqa=True)
    if torch.Tag.nondeterministic_seeded in op.tags or _NOT_COMPARED.search(op.name()):
        return None
    try:
        return op(*args, **kwargs), _written(op, args, kwargs)
    except RuntimeError:  # the device has taken these arguments, so the CPU lacks a kernel
        return None


def _difference(
    actual: torch.Tensor, expected: torch.Tensor, inputs: Any, tolerance: float | None
) -> str:
    if not (actual.is_floating_point() or actual.is_complex()):
        return (
            "" if torch.equal(actual, expected) else f"in {(actual != expected).sum()} element(s)"
        )
    # A sum that cancels keeps the rounding errors of its terms.
    floats = [x for x in [expected, *_tensors(inputs)] if x.is_floating_point() and x.numel()]
    scale = max((float(x.double().nan_to_num(0, 0, 0).abs().median()) for x in floats), default=0)
    if tolerance is None:
        tolerance = _TOLERANCES[actual.real.element_size()]
    wide = torch.complex128 if actual.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    wrong = ~torch.isclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
    if not wrong.any():
        return ""
    first = f"the first is {actual[wrong][0].item():.6g}, not {expected[wrong][0].item():.6g}"
    return f"in {wrong.sum()} of {wrong.numel()} element(s): {first}"


class _Checking(TorchDispatchMode):
    def __init__(self, tolerance: float | None) -> None:
        super().__init__()
        self._tolerance = tolerance

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if set(types) - {torch.Tensor}:
            return NotImplemented
        devices = [getattr(x, "device", x) for x in tree_leaves((args, kwargs))]
        on_device = any(isinstance(each, torch.device) and each.type == "tpu" for each in devices)
        site = observers.sites[_C.current_site()]
        if not on_device or op.is_view or _NOT_COMPUTED.search(op.name()):
            return op(*args, **kwargs)

        def stop(problem: str) -> CheckError:
            shapes = ", ".join(f"{x.dtype}{list(x.shape)}" for x in _tensors((args, kwargs)))
            gradient = "the gradient of " if torch._C._current_autograd_node() else ""
            return CheckError(f"{op} {problem}, in {gradient}{site.place}, on inputs ({shapes})")

        inputs = _on_host((args, kwargs))
        had_nan = _has_nan(inputs)
        result = op(*args, **kwargs)
        actual = _tensors(_on_host((result, _written(op, args, kwargs))))
        if not had_nan and _has_nan(actual):
            raise stop("made a NaN")
        expected = _tensors(_reference(op, *_on_host(inputs)))
        if _FIRST_ONLY.search(op._schema.name):
            expected = expected[:1]
        for ours, theirs in (
            zip(actual, expected, strict=False) if len(expected) in (1, len(actual)) else []
        ):
            if ours.shape != theirs.shape:
                raise stop(f"gave the shape {list(ours.shape)}, and the CPU {list(theirs.shape)}")
            if how := _difference(ours, theirs, inputs, self._tolerance):
                raise stop(f"differs from the CPU {how}")
        return result


@contextlib.contextmanager
def check(tolerance: float | None = None) -> Iterator[None]:
    """Raises CheckError at the first op in the block that makes a NaN or differs from the CPU.

    `tolerance` is relative, and by default follows the dtype. Each op becomes a program of its own.
    """
    with observers.watching(observers.Watch()), _Checking(tolerance):
        yield
