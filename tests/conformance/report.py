"""Writes the coverage tables into a page of the docs, between its two markers."""

from importlib.metadata import version

from pages import rewrite, table

from conformance.cases import DATABASES, DTYPES
from conformance.expected import FAILURES, ON_THE_CPU

TITLES = {"op": "op_db", "foreach": "foreach", "module": "module_db", "optim": "optim_db"}
#: The stages that run every case.
PLUGIN_STAGES = ["plugin", "constants", "strict"]


def _passes(outcome, *aspects):
    return all(failed.removesuffix(" strides") not in aspects for failed in outcome["failures"])


def _on_device(outcome, *aspects):
    return _passes(outcome, *aspects) and not outcome["fallbacks"].keys() & aspects


def _row(cases, outcomes):
    ran = [outcomes["plugin", str(case)] for case in cases]
    differentiable = [outcome for outcome in ran if "backward" in outcome["trials"]]
    on_device = sum(_on_device(outcome, "forward") for outcome in ran)
    passed = sum(_passes(outcome, "forward") for outcome in ran)
    return [
        len(ran),
        sum(outcome["trials"].get("forward", 0) for outcome in ran),
        on_device,
        passed - on_device,
        len(ran) - passed,
        len(differentiable),
        sum(_on_device(outcome, "forward", "backward") for outcome in differentiable),
        *(
            sum(_on_device(outcomes[stage, str(case)], "forward", "backward") for case in cases)
            for stage in PLUGIN_STAGES[1:]
        ),
    ]


def _names(words):
    return "any" if words == "*" else ", ".join(f"`{word}`" for word in words.split())


def _samples(outcomes, stage, cases):
    limits = [outcomes[stage, str(case)]["samples"] for case in cases]
    fewest = min((limit for limit in limits if limit is not None), default=None)
    return "every sample" if fewest is None else f"{fewest} of each entry's samples"


def _padded(cases, outcomes):
    trials = {case.name: outcomes["bounded", str(case)]["trials"].get("forward") for case in cases}
    never = sorted(name for name, count in trials.items() if not count)
    return [
        "### With bounded sizes",
        f"With {_samples(outcomes, 'bounded', cases)} in float32, {len(trials) - len(never)} of "
        f"op_db's entries ran padded with NaN, forward and backward, in "
        f"{sum(filter(None, trials.values()))} samples. The others compute nothing, take no other "
        "size, or are compiled for their exact shapes:",
        _names(" ".join(never)),
    ]


def _traced(cases, outcomes):
    counts = [outcomes["traced", str(case)]["trials"].get("traced", 0) for case in cases]
    return [
        "### Traced",
        f"With {_samples(outcomes, 'traced', cases)} in float32, {sum(map(bool, counts))} of "
        f"op_db's entries followed a new input, in {sum(counts):,} samples. The others take no "
        "tensor, or the CPU cannot trace them.",
    ]


def _tables(cases, outcomes):
    rows = []
    for database in DATABASES:
        for dtype in DTYPES:
            chosen = [case for case in cases if (case.database, case.dtype) == (database, dtype)]
            if chosen:
                rows.append([TITLES[database], dtype, *_row(chosen, outcomes)])
    single = [case for case in cases if case.dtype == "float32"]
    others = [case for case in cases if case.dtype != "float32"]
    bounded = [case.name for case in single if outcomes["plugin", str(case)]["bounded"]]
    header = "Database Dtype Entries Samples Device Fallback Fail Differentiable Backward"
    runs = ["With inputs as arguments it ran", "As constants it ran", "On the strict plugin it ran"]
    extents = (
        f"{run} {_samples(outcomes, stage, single)} in float32, and "
        f"{_samples(outcomes, stage, others)} in the other dtypes."
        for run, stage in zip(runs, PLUGIN_STAGES, strict=True)
    )
    with_every_stage = [case for case in cases if case.has_every_stage()]
    return [
        f"The run was with torch {version('torch').partition('+')[0]}. {' '.join(extents)}",
        table([*header.split(), "Constants", "Strict"], rows),
        *_padded(with_every_stage, outcomes),
        *_traced(with_every_stage, outcomes),
        "### Ops that run on the CPU",
        table(
            ["Ops", "Dtypes", "Reason"],
            [[_names(ops), _names(dtypes), reason] for ops, dtypes, reason in ON_THE_CPU],
        ),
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
        "### Float32 entries held to the CPU's own error",
        _names(" ".join(sorted(bounded))),
    ]


def write(cases, outcomes, page):
    return rewrite(page, "conformance", _tables(cases, outcomes))
