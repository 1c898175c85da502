"""Trials from op_db whose programs are padded, since each has just been run at another size."""

import copy
import random
import warnings

import torch
from support import DEVICE, count
from torch.utils._pytree import tree_map

from conformance import operators
from conformance.running import Outcome, run_trials
from conformance.trial import Place, tensors_in
from torch_tpu import _C


def _grown(sample, sizes, more, with_numbers):
    """Each of `sizes` is larger by `more`, in tensors, which repeat their elements, and numbers."""

    def grow(value):
        if type(value) is int and with_numbers and value in sizes:
            return value + more
        if isinstance(value, torch.Size):
            return torch.Size(map(grow, value))
        if not isinstance(value, torch.Tensor):
            return value
        grown = value.detach().to_dense()
        for axis, size in enumerate(value.shape):
            if size in sizes:
                grown = grown.index_select(axis, torch.arange(size + more) % size)
        if more and grown.dtype is torch.float32 and grown.shape != value.shape:
            # Results with ties are read and compared in another way, which would cut elsewhere.
            grown = grown * torch.linspace(1, 0.99, grown.numel()).view(grown.shape)
        if value.layout != torch.strided:
            grown = grown.to_sparse(layout=value.layout)
        return grown.requires_grad_(value.requires_grad)

    changed = copy.copy(sample)
    changed.input, changed.args, changed.kwargs = tree_map(
        grow, (sample.input, sample.args, sample.kwargs)
    )
    return changed


def _runs(trial, device):
    try:
        results = list(trial.stages(Place(device)))  # noqa: F841 (alive, so that they are computed)
        torch.tpu.synchronize()
    except Exception:
        return False
    return True


def _at_two_sizes(name, dtype, sample):
    """The sample's own comes last. Nothing if the CPU takes it at no other size."""
    sizes = sorted({n for x in tensors_in([sample.input, sample.args]) for n in x.shape if n > 1})
    choices = [[size] for size in sizes] + [sizes] * len(sizes)
    random.Random(sample.summary()).shuffle(choices)
    for chosen in choices:
        for with_numbers in (False, True):
            trials = [
                operators.plain_trial(name, dtype, _grown(sample, chosen, more, with_numbers))
                for more in (1, 0)
            ]
            if all(_runs(trial, "cpu") for trial in trials):
                return trials
    return []


def run(name, dtype, limit):
    """The outcome of those of the chosen samples that were padded."""
    samples = operators.samples_of(name, dtype)
    sized = [s for s in samples if any(x.numel() > 1 for x in tensors_in([s.input, s.args]))]
    total = Outcome()
    for sample in limit.choose(sized, name):
        _C.forget_programs()
        with warnings.catch_warnings(action="ignore"):
            trials = _at_two_sizes(name, dtype, sample)
            for trial in trials[:-1]:
                _runs(trial, DEVICE)
        before = count("padded_launches")
        outcome = run_trials(trials[-1:])
        total.failures = outcome.failures | total.failures
        for aspect in outcome.trials if count("padded_launches") > before else []:
            total.trials[aspect] = total.trials.get(aspect, 0) + 1
    return total
