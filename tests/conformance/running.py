"""Runs trials, many to a program since compiles take most of the time, and records the outcome."""

import contextlib
import functools
import itertools
import warnings
from dataclasses import dataclass, field

import torch
from support import DEVICE, count
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_utils import set_default_dtype

from conformance.comparison import compare_strides, compare_values
from conformance.trial import Place
from torch_tpu import _C

#: How many trials run together.
GROUP = 16
#: For small programs with inputs as arguments. They have much in common, and compile sooner as one.
LARGE_GROUP = 128
#: The aspects whose results must also have the CPU's strides.
STRIDED = ("forward", "noncontiguous")


@dataclass
class Outcome:
    """Each dict is by aspect."""

    trials: dict[str, int] = field(default_factory=dict)
    #: The first failure.
    failures: dict[str, str] = field(default_factory=dict)
    fallbacks: dict[str, list[str]] = field(default_factory=dict)
    #: How many results were held to the CPU's own error against float64.
    bounded: dict[str, int] = field(default_factory=dict)
    #: The limit on the samples, if it left any out.
    samples: int | None = None


@contextlib.contextmanager
def _as_reference(default=torch.float32):
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # as XLA does
    try:
        with set_default_dtype(default):
            yield
    finally:
        torch.set_flush_denormal(False)


class Run:
    """One trial, on the CPU at once and on the device a stage at a time."""

    def __init__(self, trial, as_constants):
        self.trial = trial
        self._place = functools.partial(Place, DEVICE, as_constants=as_constants)
        self.expected, self.raised = [], None
        try:
            with _as_reference():
                for results in itertools.islice(trial.stages(Place("cpu")), len(trial.aspects)):
                    self.expected.append(results)
        except Exception as error:
            # The device may take dtypes that the CPU does not.
            lacking = isinstance(error, NotImplementedError) and trial.aspects != ("errors",)
            self.raised = error if trial.checks_errors and not lacking else None
        self.aspects = trial.aspects[: len(self.expected) + (self.raised is not None)]
        self.reset()

    def reset(self):
        self.stages = self.trial.stages(self._place())
        self.actual, self.failures, self.fallbacks, self.bounded = [], {}, {}, []
        self.broke = False

    @contextlib.contextmanager
    def _testing(self, aspect):
        try:
            yield
        except Exception as error:
            self.broke |= not isinstance(error, AssertionError)
            message = f"{type(error).__name__}: {error}"[:600]
            self.failures.setdefault(aspect, f"{message}\n{self.trial.label[:400]}")

    def advance(self, stage):
        if stage >= len(self.aspects) or stage > len(self.actual):
            return
        before = count("cpu_fallbacks")
        torch.manual_seed(0)
        with self._testing(self.aspects[stage]):
            if stage < len(self.expected):
                self.actual.append(next(self.stages))
            else:
                self._expect_error()
        after = count("cpu_fallbacks")
        self.fallbacks[self.aspects[stage]] = [op for op in after if after[op] != before.get(op)]

    def _expect_error(self):
        raised = None
        try:
            results = next(self.stages)  # noqa: F841 (alive, so that they are computed)
            torch.tpu.synchronize()
        except Exception as error:
            raised = error
        kinds = type(raised).__bases__ if isinstance(raised, _C.BoundsError) else [type(raised)]
        assert type(self.raised) in kinds, f"raised {raised!r}, not {self.raised!r}"

    @functools.cached_property
    def _exact(self):
        # The CPU's fused attention loses a query's NaN if the keys do not fill a vector register.
        with _as_reference(torch.float64), sdpa_kernel(SDPBackend.MATH):
            stages = self.trial.stages(Place("cpu", widen=True))
            return list(itertools.islice(stages, len(self.expected)))

    def compare(self):
        for stage, actual in enumerate(self.actual):
            aspect, expected = self.aspects[stage], self.expected[stage]
            with self._testing(aspect):
                for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
                    exact = functools.partial(lambda s, i: self._exact[s][i], stage, i)
                    if compare_values(self.trial, ours, theirs, exact):
                        self.bounded.append(aspect)
                    if aspect in STRIDED and self.trial.has_fixed_strides:
                        with self._testing(f"{aspect} strides"):
                            compare_strides(ours, theirs)
                if self.trial.agreement == "seeded" and aspect == "forward":
                    torch.manual_seed(0)
                    again = next(self.trial.stages(self._place()))
                    for ours, theirs in zip(again, actual, strict=True):
                        torch.testing.assert_close(ours.cpu(), theirs.cpu(), equal_nan=True)


def _run_together(runs, most_seconds):
    before = count("compile_seconds")
    # All the forward passes come first, because a new one after a backward pass cuts the program.
    for stage in range(max(len(run.aspects) for run in runs)):
        for run in runs:
            run.advance(stage)
    for run in runs:
        run.compare()
    seconds = count("compile_seconds") - before
    slow = most_seconds is not None and seconds > most_seconds
    if len(runs) > 1 and (slow or any(run.broke for run in runs)):
        # A late error or a slow compile may be any trial's.
        for run in runs:
            run.reset()
        with contextlib.suppress(RuntimeError, IndexError):
            torch.tpu.synchronize()
        for run in runs:
            _run_together([run], most_seconds)
    elif slow:
        runs[0].failures["compile time"] = f"{seconds:.0f} s\n{runs[0].trial.label[:400]}"


#: Each is called when a group of trials has run.
PROGRESS_LISTENERS = []


def run_trials(trials, most_seconds=None, as_constants=False, together=GROUP):
    """`most_seconds` limits the time that the programs of one trial may take to compile."""
    outcome = Outcome()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trials = iter(trials)
        while runs := [Run(trial, as_constants) for trial in itertools.islice(trials, together)]:
            groups = [[run] for run in runs if run.raised]
            groups.append([run for run in runs if run.aspects and not run.raised])
            for group in filter(None, groups):
                _run_together(group, most_seconds)
            for run in runs:
                for aspect in run.aspects:
                    outcome.trials[aspect] = outcome.trials.get(aspect, 0) + 1
                for aspect in run.bounded:
                    outcome.bounded[aspect] = outcome.bounded.get(aspect, 0) + 1
                for aspect, ops in run.fallbacks.items():
                    if ops:
                        outcome.fallbacks[aspect] = sorted(
                            {*ops, *outcome.fallbacks.get(aspect, [])}
                        )
                outcome.failures = run.failures | outcome.failures
            for listener in PROGRESS_LISTENERS:
                listener()
    return outcome
