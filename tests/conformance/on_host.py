"""The forward passes of op_db's samples, as the host evaluates bookkeeping. It compiles nothing."""

import contextlib
import warnings

import torch
from support import evaluating_on_host

from conformance import operators
from conformance.running import Outcome, Run
from torch_tpu import _C


def _is_evaluated(result):
    return not isinstance(result, torch.Tensor) or not result.is_tpu or _C.evaluate_on_host(result)


def run(name, dtype, limit, variants):
    """It counts only the trials that the host can evaluate."""
    outcome = Outcome()
    with warnings.catch_warnings(action="ignore"), evaluating_on_host():
        for trial in operators.trials(name, dtype, limit, variants):
            trial.aspects = trial.aspects[:1]
            with torch.no_grad():
                each = Run(trial, as_constants=False)
                if each.raised or not each.aspects:
                    continue
                each.advance(0)
                if each.actual and all(map(_is_evaluated, each.actual[0])):
                    each.compare()
                    outcome.trials["host"] = outcome.trials.get("host", 0) + 1
                    outcome.failures = each.failures | outcome.failures
            del each
            with contextlib.suppress(RuntimeError, IndexError):
                torch.tpu.synchronize()
    return outcome
