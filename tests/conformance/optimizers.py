"""Trials from optim_db: three steps of each configuration, in each implementation."""

import copy
import functools
import inspect

import torch
from torch.testing._internal.common_optimizers import optim_db

from conformance.trial import Trial, tensors_in

ENTRIES = {info.name: info for info in optim_db}


def supports(entry, dtype):
    return dtype in (torch.float32, torch.float64) or (dtype.is_complex and entry.supports_complex)


def _train(entry, options, weights, targets, place):
    weights, targets = place((weights, targets))
    options = copy.deepcopy(options)
    if place.device == "cpu":
        options.pop("capturable", None)  # it keeps the step counts on the device
    optimizer = entry.optim_cls(weights, **options)

    def closure():
        optimizer.zero_grad()
        loss = sum((w - t).abs().square().sum() for w, t in zip(weights, targets, strict=True))
        loss.backward()
        if entry.only_supports_sparse_grads:
            for weight in weights:
                weight.grad = weight.grad.to_sparse()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    # L-BFGS keeps a history of differences, which after convergence are rounding errors.
    state = [] if entry.step_requires_closure else optimizer.state_dict()["state"]
    yield [*weights, *tensors_in(state)]


def _configurations(entry, dtype):
    flags = inspect.signature(entry.optim_cls).parameters
    kinds = [{"foreach": False}, {"foreach": True}] if "foreach" in entry.supported_impls else [{}]
    if "fused" in entry.supported_impls and not dtype.is_complex:
        kinds.append({"fused": True})
    for each in entry.optim_inputs_func("cpu", dtype):
        for kind in kinds:
            # PyTorch refuses a tensor for a number there, on every device.
            if not (kind.get("foreach") and tensors_in(each.kwargs)):
                yield each.kwargs | kind
    if "capturable" in flags:
        yield from ({"capturable": True} | kind for kind in kinds)


def trials(name, dtype, limit, _variants):
    entry = ENTRIES[name]
    torch.manual_seed(0)
    shapes = [(4, 3), (2, 5) if name == "Muon" else (5,)]  # Muon takes only matrices
    weights = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    targets = [torch.randn(shape, dtype=dtype) for shape in shapes]
    for options in limit.choose(_configurations(entry, dtype), name):
        stages = functools.partial(_train, entry, options, weights, targets)
        yield Trial(f"{name}({options})", ("forward",), stages)
