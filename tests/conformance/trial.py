"""A trial is one computation that runs on the device and on the CPU."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map


def constant(tensor, device):
    """Its values on the device, as part of a program's text and not as an argument."""
    digits = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes().hex()
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return torch.ops.torch_tpu.constant_(blank, digits)


class Place:
    """Copies a trial's arguments, keeping their strides and the memory that they share."""

    def __init__(self, device, widen=False, as_constants=False):
        self.device, self.widen, self._as_constants = device, widen, as_constants
        self._storages, self._tensors, self._ragged = {}, {}, {}
        self._activation = None

    def __call__(self, arguments):
        return tree_map(self._move, arguments)

    def _move(self, value):
        if isinstance(value, torch.device | str) and str(value) == "cpu":
            return self.device
        if isinstance(value, torch.dtype):
            return self._dtype(value)
        if not isinstance(value, torch.Tensor) or value.is_meta:
            return value
        if id(value) not in self._tensors:
            self._tensors[id(value)] = value, self._copy(value)
        return self._tensors[id(value)][1]

    def _dtype(self, dtype):
        inexact = dtype.is_floating_point or dtype.is_complex
        return torch.promote_types(dtype, torch.float64) if self.widen and inexact else dtype

    def _copy_of_parts(self, tensor):
        if not tensor.is_nested:
            return tensor.to(self.device, self._dtype(tensor.dtype), copy=True)
        # Jagged tensors have the same ragged size if they have the very same offsets or lengths.
        ragged = str(tensor.size(tensor._ragged_idx))
        if ragged not in self._ragged:
            self._ragged[ragged] = self((tensor.offsets(), tensor.lengths()))
        return torch.nested.nested_tensor_from_jagged(
            self._copy(tensor._values),
            *self._ragged[ragged],
            tensor._ragged_idx,
            tensor._maybe_min_seqlen,
            tensor._maybe_max_seqlen,
        ).detach()

    def _copy(self, tensor):
        if tensor.layout != torch.strided:
            return self._copy_of_parts(tensor.detach()).requires_grad_(tensor.requires_grad)
        if self._as_constants and tensor.requires_grad and self._activation is None:
            # With none alive, the constant would be computed apart, as a parameter's first value.
            with torch.enable_grad():
                self._activation = torch.ones(1).to(self.device).requires_grad_().neg()
        storage = tensor.untyped_storage()
        key = storage._cdata, tensor.dtype
        if key not in self._storages:
            flat = torch.empty(0, dtype=tensor.dtype).set_(storage.clone())
            if self._as_constants:
                self._storages[key] = constant(flat, self.device)
            else:
                self._storages[key] = flat.to(self.device, self._dtype(tensor.dtype))
        moved = self._storages[key].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )
        moved = moved.conj() if tensor.is_conj() else moved
        moved = moved._neg_view() if tensor.is_neg() else moved
        return moved.detach().requires_grad_(tensor.requires_grad)


@dataclass
class Trial:
    label: str
    #: What each stage tests, such as "forward" and then "backward".
    aspects: tuple[str, ...]
    #: Yields the results of each stage. Where the CPU raises, the device must raise the same.
    stages: Callable[[Place], Iterator[list]]
    #: "values", or less where they are not determined: "finite" (any NaN or infinity may stand
    #: for another), "seeded" (the same seed gives the same values) or "types".
    agreement: str = "values"
    #: The entry's own, as arguments of assert_close.
    tolerance: dict | None = None
    has_fixed_strides: bool = True
    #: If not, a stage that raises on the CPU is left out.
    checks_errors: bool = True


def some(items, limit, seed):
    """At most `limit` of them, chosen by a fixed seed."""
    items = list(items)
    if limit is None or len(items) <= limit:
        return items
    return random.Random(seed).sample(items, limit)


@dataclass
class Limit:
    """How many of an entry's samples to take, or None for all."""

    most: int | None
    left_some_out: bool = False

    def choose(self, samples, seed):
        samples = list(samples)
        chosen = some(samples, self.most, seed)
        self.left_some_out |= len(chosen) < len(samples)
        return chosen


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def gradients(results, arguments):
    """Those of a fixed weighting of the results."""
    inputs = [x for x in tensors_in(arguments) if x.requires_grad]
    outputs = [
        y.values() if y.is_nested else y.to_dense() for y in tensors_in(results) if y.requires_grad
    ]
    if not inputs or not outputs:
        return []
    weights = [
        (torch.arange(y.numel()) % 7 / 4 - 0.5).view(y.shape).to(y.device, y.dtype) for y in outputs
    ]
    return list(torch.autograd.grad(outputs, inputs, weights, allow_unused=True))
