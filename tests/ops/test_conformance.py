"""A seeded part of `make conformance` with every dense entry, and tests of its own checks."""

import json
import os
import random
import subprocess
import sys
from collections import defaultdict

import pytest
import torch
from conformance import workers
from conformance.__main__ import ENVIRONMENT, options_for
from conformance.cases import DTYPES, Case, all_cases
from conformance.expected import FAILURES, expected_failures, surprises
from conformance.running import run_trials
from conformance.trial import Trial
from support import ROOT

from torch_tpu import _C

CASES = all_cases()


def test_every_lowering_names_an_op_that_a_backend_may_serve():
    assert _C.unused_lowerings() == []


def subset():
    """Each entry's first dtype with the variants, and for every third entry one more without.

    Of the sparse and jagged entries, most of which repeat a dense op, it takes one in six.
    """
    by_entry = defaultdict(list)
    for case in CASES:
        by_entry[case.database, case.name].append(case)
    for i, (first, *others) in enumerate(by_entry.values()):
        if not first.is_strided() and i % 6:
            continue
        yield pytest.param(first, 1, id=str(first))
        for case in random.Random(first.name).sample(others, min(len(others), i % 3 == 0)):
            yield pytest.param(case, 0, id=str(case))


@pytest.fixture(scope="module")
def worker():
    worker = workers.Worker(ENVIRONMENT)
    yield worker
    worker.stop()


@pytest.mark.parametrize(("case", "variants"), list(subset()))
def test_some_samples(case, variants, worker):
    options = {"limit": 1 + variants, "variants": variants}
    if expected := expected_failures(case) - {"compile time"}:  # the sample that fails must run
        options = options_for("plugin", case, None if expected & {"forward", "backward"} else 2)
    assert surprises(case, worker.run(case, options)) == []


PADDED = "cumsum gather nn.functional.conv1d nn.functional.layer_norm scatter_add sort topk var"


@pytest.mark.parametrize("name", PADDED.split())
def test_some_samples_with_bounded_sizes(name, worker):
    case = Case("op", name, "float32")
    outcome = worker.run(case, options_for("bounded", case, 3))
    assert (outcome["failures"], set(outcome["trials"])) == ({}, {"forward", "backward"})


@pytest.mark.parametrize("stage", ["constants", "traced"])
@pytest.mark.parametrize("name", ["clamp", "div.floor_rounding", "nn.functional.conv1d", "sign"])
def test_some_samples_as_constants_and_traced(name, stage, worker):
    case = Case("op", name, "float32")
    outcome = worker.run(case, options_for(stage, case, 2))
    assert outcome["failures"] == {}
    assert outcome["trials"]["traced" if stage == "traced" else "forward"] > 0


EVALUATED = """
    argmax bitwise_right_shift cat clamp constant_pad_nd cummax cumsum div.floor_rounding flip
    gather ge index_add log1p masked.amin nonzero_static permute pow remainder scatter_add sign
    slice_scatter sort long var where
    """


def evaluated_cases():
    for case in CASES:
        kind = case.dtype in ("float32", "bfloat16", "int64", "uint8", "bool")
        if case.database == "op" and kind and "*" not in expected_failures(case):
            is_quick = case.name in EVALUATED.split()
            yield pytest.param(
                case, is_quick, id=str(case), marks=[] if is_quick else pytest.mark.full
            )


@pytest.mark.parametrize(("case", "is_quick"), list(evaluated_cases()))
def test_samples_that_the_host_evaluates(case, is_quick, worker):
    outcome = worker.run(case, {"limit": 40, "variants": 2, "stage": "host"})
    assert outcome["failures"] == {}
    assert outcome["trials"] or not is_quick


def test_the_lists_name_what_exists():
    for failure in FAILURES:
        for name in failure.names.split():
            dtypes = {case.dtype for case in CASES if case.name == name}
            assert dtypes, name
            assert failure.dtypes == "*" or set(failure.dtypes.split()) <= set(DTYPES)


def failures_of(on_cpu, on_device, aspect="forward"):
    def stages(place):
        x = place(torch.arange(6.0).view(2, 3))
        yield [(on_cpu if place.device == "cpu" else on_device)(x)]

    return run_trials([Trial("planted", (aspect,), stages)]).failures


@pytest.mark.parametrize(
    ("wrong", "failed"),
    [
        (lambda x: x * 1.0001, "forward"),
        (lambda x: x / x * x, "forward"),
        (lambda x: x.double(), "forward"),
        (lambda x: x.view(3, 2), "forward"),
        (lambda x: x[torch.tensor([0, 2])], "forward"),
        (lambda x: x.T.contiguous().T, "forward strides"),
    ],
)
def test_a_wrong_result_is_caught(wrong, failed):
    assert list(failures_of(torch.clone, wrong)) == [failed]


def test_a_missing_or_different_error_is_caught():
    def bad(x):
        return x.sum(5)

    assert not failures_of(bad, bad, "errors")
    assert failures_of(bad, torch.clone, "errors")
    assert failures_of(bad, lambda x: x @ x, "errors")


def test_an_unexpected_pass_and_a_fallback_are_surprises():
    passed = {"trials": {"forward": 1, "errors": 1}, "failures": {}}
    assert surprises(Case("op", "chalf", "float32"), passed)
    assert surprises(Case("op", "narrow_copy", "float32"), passed)
    assert not surprises(Case("op", "add", "float32"), passed)
    assert surprises(
        Case("op", "add", "float32"), passed | {"fallbacks": {"forward": ["aten::add"]}}
    )


def test_a_case_that_passes_when_folded_is_held_to_that():
    case = Case("op", "__rpow__", "complex64")
    passed = {"trials": {"forward": 1, "backward": 1}, "failures": {}}
    failed = passed | {"failures": {"backward": "not close"}}
    assert not surprises(case, passed, "constants")
    assert surprises(case, failed, "constants")
    assert surprises(case, passed, "plugin")


@pytest.mark.full
def test_a_crashed_worker_costs_one_case():
    options = {"limit": 1, "variants": 0}
    jobs = [(Case("op", name, "float32"), options) for name in ("no such entry", "neg")]
    (_, crashed), (_, passed) = workers.run_in_parallel(jobs, 1, {})
    assert list(crashed["failures"]) == ["process"]
    assert (passed["failures"], passed["trials"]) == ({}, {"forward": 1, "backward": 1})


@pytest.mark.full
def test_a_run_resumes_and_tries_a_failure_again_with_as_many_samples(tmp_path):
    done = {"trials": {}, "failures": {}, "samples": None}
    failed = done | {"failures": {"forward": "wrong"}}
    records = [["plugin", "op-neg-int32", done], ["plugin", "op-neg-int64", failed]]
    results = tmp_path / "results.jsonl"
    results.write_text("\n".join(map(json.dumps, records)) + '\n["plugin", "op-neg-int6')
    command = ["conformance", "--match", "op-neg-int", "--stages", "plugin", "--results", results]
    command += ["--samples", "1"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    printed = subprocess.check_output([sys.executable, "-m", *command], env=environment, text=True)
    assert "1 of 2 cases to run" in printed
    _, case, outcome = json.loads(results.read_text().splitlines()[-1])
    assert (case, outcome["samples"]) == ("op-neg-int64", None)
