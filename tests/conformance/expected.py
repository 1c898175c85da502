"""The one list of expected failures, and the ops that may run on the CPU."""

from typing import NamedTuple


class Failure(NamedTuple):
    #: These three are separated by spaces, or commas for aspects. "*" is every dtype.
    names: str
    dtypes: str
    aspects: str
    reason: str


FAILURES = []

#: The ops that samples may run on the CPU.
ON_THE_CPU = ""


def expected_failures(case):
    """The aspects in which `case` must fail."""
    return {
        aspect
        for failure in FAILURES
        if case.name in failure.names.split()
        and (failure.dtypes == "*" or case.dtype in failure.dtypes.split())
        for aspect in failure.aspects.split(", ")
    }


def surprises(case, outcome):
    """What the list does not foresee in an Outcome that is given as a dict."""
    expected, failures = expected_failures(case), outcome["failures"]
    found = [f"{aspect}: {failures[aspect]}" for aspect in failures if aspect not in expected]
    tried = outcome.get("trials", {})
    found += [
        f"{aspect}: passed unexpectedly"
        for aspect in sorted(expected - failures.keys())
        if aspect.removesuffix(" strides") in tried
    ]
    allowed = {f"aten::{op}" for op in ON_THE_CPU.split()}
    for aspect, ops in outcome.get("fallbacks", {}).items():
        if aspect != "errors" and (unlisted := sorted(set(ops) - allowed)):
            found.append(f"{aspect}: ran on the CPU: {', '.join(unlisted)}")
    return found
