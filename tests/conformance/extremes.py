"""Samples with NaN, infinities and the ends of a dtype's range."""

import copy
import random

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo

_ORDINARY = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -2.5, 3.0, 20.0, -20.0, 1e-4]


def _table(dtype, low=None, high=None, exclude_zero=False):
    if dtype is torch.bool:
        values = [False, True]
    elif dtype.is_complex:
        parts = [0.0, 0.5, -1.5, 20.0, -1e-4]
        values = [complex(a, b) for a in parts for b in parts] + [complex(torch.nan, 1)]
    elif dtype.is_floating_point:
        info = torch.finfo(dtype)
        far = [100.0, -100.0, 1e4, -1e4, info.max**0.6, info.tiny**0.4, info.max, info.min]
        return torch.tensor([*_ORDINARY, *far, torch.inf, -torch.inf, torch.nan], dtype=dtype)
    else:
        # The CPU's division of the lowest integer by -1 stops the process.
        info = torch.iinfo(dtype)
        values = [n for n in (0, 1, -1, 2, -3, 7, 40, 100, info.max, info.min + 1) if n >= info.min]
        values = [n for n in values if (low is None or n >= low) and (high is None or n <= high)]
    return torch.tensor([value for value in values if value or not exclude_zero], dtype=dtype)


def _elementwise(entry, dtype, like):
    x = _table(dtype)
    if entry.name in ("byte", "char", "short", "int", "long"):
        x = x[x.to(torch.complex128).abs() < 2**31]  # C++ leaves the cast of the others undefined
    if isinstance(entry, UnaryUfuncInfo):
        return SampleInput(x, *like.args, **like.kwargs)
    y = _table(dtype, **(entry.rhs_make_tensor_kwargs or {}))
    if "polynomial" in entry.name:
        y = y[y.double().abs() <= 100]  # the CPU loops once for each degree
        x = x[~x.isnan()]  # and for NaN returns a variable that it has not set
    return SampleInput(x[:, None], y)


def _planted(sample, values):
    x = sample.input.detach().clone(memory_format=torch.contiguous_format)
    places = random.Random(x.numel()).sample(range(x.numel()), len(values))
    x.view(-1)[places] = torch.tensor(values, dtype=x.dtype)
    planted = copy.copy(sample)
    planted.input = x
    return planted


def extreme_samples(entry, dtype, samples):
    if isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo):
        yield from (_elementwise(entry, dtype, like) for like in samples[:1])
        return
    for sample in samples if entry.name != "linalg.eigvals" else []:  # it crashes on the CPU
        x = sample.input
        if isinstance(x, torch.Tensor) and x.is_floating_point() and x.layout == torch.strided:
            for values in ([torch.nan], [torch.inf, -torch.inf]):
                if x.numel() >= len(values):
                    yield _planted(sample, values)
