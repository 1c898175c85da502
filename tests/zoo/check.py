"""Runs one architecture on the device and on the CPU."""

import copy
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from support import DEVICE, count

from torch_tpu import _C
from zoo.architectures import build
from zoo.trainings import DETECTORS, TRAININGS

#: Of a tensor's largest element. A gradient that is zero but for rounding has no scale of its own,
#: so none is given less than a hundredth of the largest gradient's.
TOLERANCE = 1e-4
LEAST_SHARES = {"forward": 0, "backward": 0.01}
#: The CPU's own float32 gradients are further than that from its float64 ones, so the exact
#: gradients would miss it too. These must also be that close to the float64 results.
ILL_CONDITIONED = {"efficientnet"}
MOST_PROGRAMS = 15


@dataclass
class Outcome:
    failures: dict[str, str] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    launches: int = 0
    programs: int = 0


def forward_and_backward(model, inputs, device):
    model = copy.deepcopy(model).to(device)
    result = model(**{name: tensor.to(device) for name, tensor in inputs.items()})
    if "labels" in inputs:
        outputs = {"loss": result.loss, "logits": result.logits}
    else:
        weights = torch.randn(result[0].shape, generator=torch.Generator().manual_seed(0))
        outputs = {"loss": (result[0] - weights.to(device)).square().mean(), "output": result[0]}
    del result
    outputs["loss"].backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {
        aspect: {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        for aspect, tensors in {"forward": outputs, "backward": gradients}.items()
    }


def largest_error(actual, expected, least_share):
    assert actual.keys() == expected.keys()
    least = least_share * max(tensor.abs().max() for tensor in expected.values())
    errors = [(actual[k] - x).abs().max() / x.abs().max().clamp(least) for k, x in expected.items()]
    return torch.stack(errors).max().item()


def in_float64(model, inputs):
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    return forward_and_backward(copy.deepcopy(model).double(), wide, "cpu")


class Training(NamedTuple):
    """Its losses must follow the CPU's, from few programs."""

    name: str

    def run(self, steps=200):
        outcome = Outcome()
        try:
            train = (TRAININGS | DETECTORS)[self.name]
            expected = torch.stack(list(train("cpu", steps)))
            # As in a user's new process, and not as a worker has been set up or used.
            _C.forget_programs()
            _C.forget_sizes()
            _C.set_parting(_C.Choice.as_needed)
            before = torch.tpu.stats()
            actual = torch.stack([loss.cpu() for loss in list(train(DEVICE, steps))])
            outcome.launches = count("launches") - before["launches"]
            outcome.programs = count("compiles") - before["compiles"]
            error = outcome.errors["losses"] = largest_error({"": actual}, {"": expected}, 0)
            if not error <= TOLERANCE:
                outcome.failures["losses"] = f"an error of {error:.1e}"
            if outcome.programs > MOST_PROGRAMS:
                outcome.failures["programs"] = f"{outcome.programs} programs"
        except Exception as error:
            outcome.failures["run"] = f"{type(error).__name__}: {error}"
        return outcome


class Architecture(NamedTuple):
    name: str

    def run(self):
        outcome = Outcome()
        try:
            model, inputs = build(self.name)
            expected = forward_and_backward(model, inputs, "cpu")
            before = count("launches")
            actual = forward_and_backward(model, inputs, DEVICE)
            outcome.launches = count("launches") - before
            references = {"": expected}
            if self.name in ILL_CONDITIONED:
                references[" against float64"] = in_float64(model, inputs)
            for against, reference in references.items():
                for aspect, least_share in LEAST_SHARES.items():
                    error = largest_error(actual[aspect], reference[aspect], least_share)
                    outcome.errors[aspect + against] = error
                    if not error <= TOLERANCE:
                        outcome.failures[aspect + against] = f"an error of {error:.1e}"
        except Exception as error:
            outcome.failures["run"] = f"{type(error).__name__}: {error}"
        return outcome
