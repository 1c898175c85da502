"""Trials from the databases of _foreach_ ops."""

import functools

import torch
from torch.testing._internal import common_methods_invocations as databases
from torch.utils._pytree import tree_leaves

from conformance.operators import own_tolerance, supports
from conformance.trial import Trial, gradients, some

__all__ = ["ENTRIES", "supports", "trials"]

ENTRIES = {
    op.name: op
    for kind in ("unary", "binary", "pointwise", "reduce", "other")
    for op in getattr(databases, f"foreach_{kind}_op_db")
}


def _call(function, sample, place):
    first, args, kwargs = given = place((sample.input, sample.args, sample.kwargs))
    results = function(first, *args, **kwargs)
    yield tree_leaves(results)
    yield gradients(results, given)


def _call_in_place(function, sample, place):
    first, args, kwargs = place((sample.input, sample.args, sample.kwargs))
    with torch.no_grad():
        function(first, *args, **kwargs)
    yield first


def trials(name, dtype, limit, variants):
    entry = ENTRIES[name]
    backward = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    trial = functools.partial(Trial, tolerance=own_tolerance(entry, dtype))
    torch.manual_seed(0)
    for noncontiguous in (False, True)[: 1 + bool(variants)]:
        samples = entry.sample_inputs(
            "cpu", dtype, backward, num_input_tensors=[2], noncontiguous=noncontiguous
        )
        chosen = some(samples, variants, name) if noncontiguous else limit.choose(samples, name)
        for sample in chosen:
            # The numbers of addcmul and addcdiv stay on the CPU, as CUDA wants them.
            if isinstance(numbers := sample.kwargs.get("scalars"), torch.Tensor):
                sample.kwargs["scalars"] = numbers.tolist()
            if entry.method_variant:
                aspects = ("noncontiguous",) if noncontiguous else ("forward", "backward")
                call = functools.partial(_call, entry.method_variant, sample)
                yield trial(sample.summary(), aspects[: 1 + backward], call)
            if (
                entry.inplace_variant
                and (variants or not entry.method_variant)
                and isinstance(sample.input, list)
            ):
                call = functools.partial(_call_in_place, entry.inplace_variant, sample)
                yield trial(sample.summary(), ("in place",), call)
