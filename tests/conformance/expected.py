"""The one list of expected failures, and the ops that may run on the CPU."""

from typing import NamedTuple


class Failure(NamedTuple):
    #: Entries and dtypes are separated by spaces, and aspects by commas. "*" stands for any.
    names: str
    dtypes: str
    aspects: str
    reason: str


FAILURES = [
    Failure(
        "sparse.mm.reduce sparse.sampled_addmm to_sparse SparseAdam",
        "*",
        "*",
        "Sparse layouts are not supported.",
    ),
    Failure("chalf", "*", "*", "XLA has no complex type of 16-bit parts."),
    Failure("complex", "float16", "*", "XLA has no complex type of 16-bit parts."),
    Failure(
        "narrow_copy",
        "float32",
        "errors",
        "A dimension out of range is an IndexError, as on CUDA. The CPU fails an assertion.",
    ),
]

#: The ops that samples may run on the CPU, with their dtypes and the reason.
ON_THE_CPU = [
    ("linalg_eig", "*", "XLA has no general eigensolver. CUDA's works on the host too."),
]


def _lists(listed, word):
    return listed == "*" or word in listed.split()


def expected_failures(case):
    """The aspects in which `case` must fail."""
    return {
        aspect
        for failure in FAILURES
        if case.name in failure.names.split() and _lists(failure.dtypes, case.dtype)
        for aspect in failure.aspects.split(", ")
    }


def surprises(case, outcome):
    """What these lists do not foresee in an Outcome that is given as a dict."""
    expected, failures = expected_failures(case), outcome["failures"]
    if "*" in expected and "process" not in failures:
        return [] if failures else ["forward: passed unexpectedly"]
    found = [f"{aspect}: {failures[aspect]}" for aspect in failures if aspect not in expected]
    found += [
        f"{aspect}: passed unexpectedly"
        for aspect in sorted(expected - failures.keys())
        if aspect.removesuffix(" strides") in outcome.get("trials", {})
    ]
    allowed = {
        f"aten::{op}"
        for ops, dtypes, _ in ON_THE_CPU
        for op in ops.split()
        if _lists(dtypes, case.dtype)
    }
    for aspect, ops in outcome.get("fallbacks", {}).items():
        if aspect != "errors" and (unlisted := sorted(set(ops) - allowed)):
            found.append(f"{aspect}: ran on the CPU: {', '.join(unlisted)}")
    return found
