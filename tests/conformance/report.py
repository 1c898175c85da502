"""Writes each stage's results into its own part of a page of the docs."""

from importlib.metadata import version

from pages import rewrite, table

from conformance.cases import DATABASES, DTYPES, LAYOUTS
from conformance.expected import FAILURES, surprises

TITLES = {"op": "op_db", "module": "module_db", "optim": "optim_db"}


def _passes(outcome, *aspects):
    return all(failed.removesuffix(" strides") not in aspects for failed in outcome["failures"])


def _on_device(outcome, *aspects):
    return _passes(outcome, *aspects) and not outcome["fallbacks"].keys() & aspects


def _trials(outcomes, aspect):
    return sum(outcome["trials"].get(aspect, 0) for outcome in outcomes)


def _row(outcomes):
    ran = [outcome for outcome in outcomes if outcome["trials"]]
    differentiable = [outcome for outcome in ran if "backward" in outcome["trials"]]
    on_device = sum(_on_device(outcome, "forward") for outcome in ran)
    passed = sum(_passes(outcome, "forward") for outcome in ran)
    return [
        len(ran),
        _trials(ran, "forward"),
        on_device,
        passed - on_device,
        len(ran) - passed,
        len(differentiable),
        sum(_on_device(outcome, "forward", "backward") for outcome in differentiable),
    ]


def _names(words):
    return "any" if words == "*" else ", ".join(f"`{word}`" for word in words.split())


def _extent(outcomes):
    def samples(chosen):
        fewest = min(filter(None, (outcome["samples"] for outcome in chosen)), default=None)
        return "every sample" if fewest is None else f"{fewest} of each entry's samples"

    single = samples(each for case, each in outcomes.items() if case.dtype == "float32")
    others = [each for case, each in outcomes.items() if case.dtype != "float32"]
    rest = f", and {samples(others)} in the other dtypes" if others else ""
    return f"With torch {version('torch').partition('+')[0]}, {single} ran in float32{rest}."


def _by_dtype(outcomes):
    rows = []
    for database in DATABASES:
        for dtype in DTYPES:
            cases = [case for case in outcomes if (case.database, case.dtype) == (database, dtype)]
            if cases:
                rows.append(
                    [
                        TITLES.get(database, database),
                        dtype,
                        *_row([outcomes[case] for case in cases]),
                    ]
                )
    header = "Database Dtype Entries Samples Device Fallback Fail Differentiable Backward"
    held = [
        case.name for case, each in outcomes.items() if case.dtype == "float32" and each["bounded"]
    ]
    return [
        _extent(outcomes),
        table(header.split(), rows),
        f"These float32 entries were held to the CPU's own error: {_names(' '.join(sorted(held)))}",
    ]


def _totals(outcomes):
    entries, samples, device, fallback, fail, differentiable, backward = _row(outcomes.values())
    return [
        f"{_extent(outcomes)} That is {samples:,} samples of {entries:,} entries and dtypes. "
        f"Forward, {device:,} pass on the device, {fallback} with a fallback, and {fail} fail. Of "
        f"the {differentiable:,} differentiable ones, {backward:,} pass both ways on the device."
    ]


def _layouts(outcomes):
    rows = [
        [database, *_row([each for case, each in outcomes.items() if case.database == database])]
        for database in LAYOUTS
    ]
    header = "Layout Cases Samples Device Fallback Fail Differentiable Backward"
    return [_extent(outcomes), table(header.split(), rows)]


def _padded(outcomes):
    never = sorted(case.name for case, each in outcomes.items() if not _trials([each], "forward"))
    return [
        f"{_extent(outcomes)} {len(outcomes) - len(never)} of op_db's entries ran padded with NaN, "
        f"forward and backward, in {_trials(outcomes.values(), 'forward'):,} samples. The others "
        "compute nothing, take no other size, or are compiled for their exact shapes:",
        _names(" ".join(never)),
    ]


def _traced(outcomes):
    counts = [_trials([each], "traced") for each in outcomes.values()]
    return [
        f"{_extent(outcomes)} {sum(map(bool, counts))} of op_db's entries were given a new input, "
        f"in {sum(counts):,} samples. The others take no tensor, or the CPU cannot trace them."
    ]


def _lists():
    return [
        "### Expected failures",
        table(
            ["Entries", "Dtypes", "In", "Reason"],
            [
                [
                    _names(each.names),
                    _names(each.dtypes),
                    each.aspects.replace("*", "all"),
                    each.reason,
                ]
                for each in FAILURES
            ],
        ),
    ]


PARTS = {
    "plugin": _by_dtype,
    "constants": _totals,
    "strict": _totals,
    "bounded": _padded,
    "traced": _traced,
    "layouts": _layouts,
}


def write(stage, outcomes, page):
    """`outcomes` has every case of the stage."""
    unforeseen = " ".join(
        str(case) for case, each in outcomes.items() if surprises(case, each, stage)
    )
    verdict = f"These cases did not go as expected: {_names(unforeseen)}"
    verdict = verdict if unforeseen else "Every case went as expected."
    rewrite(page, "conformance", [*PARTS[stage](outcomes), verdict], stage)
    return rewrite(page, "conformance", _lists(), "lists")
