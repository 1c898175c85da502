"""Trials from module_db."""

import copy
import functools

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

from conformance.operators import own_tolerance
from conformance.trial import Place, Trial, gradients

ENTRIES = {info.formatted_name: info for info in module_db}


def supports(entry, dtype):
    return dtype in (torch.float32, torch.float64) and dtype in entry.dtypes


def _call(module, inputs, place):
    module = copy.deepcopy(module).to(place.device, torch.float64 if place.widen else None)
    args, kwargs = given = place((inputs.args, inputs.kwargs))
    results = module(*args, **kwargs)
    yield [*tree_leaves(results), *(buffer.clone() for buffer in module.buffers())]
    yield gradients(results, (given, list(module.parameters())))


def _draws(stages):
    before = torch.get_rng_state()
    next(stages(Place("cpu")))
    return not torch.equal(before, torch.get_rng_state())


def trials(name, dtype, limit, _variants):
    entry = ENTRIES[name]
    torch.manual_seed(0)
    for training in (True, False)[: 1 + entry.train_and_eval_differ]:
        samples = entry.module_inputs_func(entry, "cpu", dtype, True, training)
        for sample in limit.choose((each for each in samples if each.forward_input), name):
            made = sample.constructor_input
            module = entry.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
            if entry.is_lazy:
                module(*sample.forward_input.args, **sample.forward_input.kwargs)
            stages = functools.partial(_call, module, sample.forward_input)
            yield Trial(
                f"{sample.desc} {module} training={training}",
                ("forward", "backward"),
                stages,
                "seeded" if _draws(stages) else "values",
                own_tolerance(entry, dtype),
            )
