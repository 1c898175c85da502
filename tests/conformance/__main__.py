"""Runs every sample of PyTorch's test databases, and writes the results into the docs.

A stage is written once all its cases have run. A run goes on from where the last one stopped, and
tries again what failed there. After a whole run with no surprise, the next starts afresh.
"""

import argparse
import json
import os
import re
import sys
from pathlib import Path

from conformance.expected import expected_failures, surprises
from conformance.workers import ON_STRICT, run_in_parallel

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"TORCH_TPU_FALLBACK": "warn", "TORCH_TPU_CACHE_DIR": "", "TPU_SKIP_MDS_QUERY": "1"}
#: "plugin" runs on TORCH_TPU_PLATFORM, "constants" the same with inputs that XLA can fold, and
#: "strict" on the strict plugin. "bounded" runs op_db's float32 samples padded, and "traced"
#: through torch.jit.trace. "layouts" runs sparse and jagged tensors, as "strict" also does.
#: "v5e" has libtpu compile the programs, and runs only if asked for.
STAGES = {
    "plugin": {"TORCH_TPU_TARGET": ""},
    "constants": {"TORCH_TPU_TARGET": ""},
    "strict": {"TORCH_TPU_TARGET": "", **ON_STRICT},
    "bounded": {"TORCH_TPU_TARGET": ""},
    "traced": {"TORCH_TPU_TARGET": ""},
    "layouts": {"TORCH_TPU_TARGET": ""},
    "v5e": {"TORCH_TPU_TARGET": "v5e"},
}
USUAL_STAGES = [stage for stage in STAGES if stage != "v5e"]
#: These compile as users' programs do. The others skip XLA's optimisation of machine code.
OPTIMISED_STAGES = ["plugin", "constants", "bounded", "layouts"]


def cases_of(stage, cases):
    if stage in ("bounded", "traced"):
        return [case for case in cases if case.has_every_stage()]
    if stage in ("strict", "v5e"):
        return cases
    return [case for case in cases if case.is_strided() != (stage == "layouts")]


def options_for(stage, case, limit):
    if stage != "v5e":
        return {"limit": limit, "variants": 4 if case.dtype == "float32" else 1, "stage": stage}
    known_slow = "compile time" in expected_failures(case)
    return {"limit": limit, "variants": 0, "most_seconds": None if known_slow else 10}


def parse():
    parser = argparse.ArgumentParser("python -m conformance", description=__doc__)
    parser.add_argument("--match", default="", help="a regex for cases such as op-add-float32")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=USUAL_STAGES)
    parser.add_argument("--samples", type=int, help="at most so many an entry; default: all")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--quick", action="store_true", help="less optimisation; writes no page")
    parser.add_argument("--cache", default="", help="a folder that keeps the compiled programs")
    parser.add_argument("--restart", action="store_true", help="forget the earlier results")
    parser.add_argument("--results", type=Path, help="where they are kept; default: in build/")
    args = parser.parse_args()
    args.results = args.results or ROOT / "build" / f"conformance{'-quick' * args.quick}.jsonl"
    return args


def load(path):
    """The latest outcome of each stage and case. A line that was cut short is dropped."""
    lines = path.read_text().splitlines() if path.exists() else []
    records = [json.loads(line) for line in lines if line.endswith("}]")]
    return {(stage, case): outcome for stage, case, outcome in records}


def main():
    args = parse()
    os.environ.setdefault("TORCH_TPU_PLATFORM", "cpu")
    # The workers import this module too, and must not load torch before they are set up.
    from conformance import report
    from conformance.cases import all_cases

    everything = all_cases()
    cases = [case for case in everything if re.search(args.match, str(case))]
    if not cases:
        sys.exit(f"No case matches {args.match!r}")
    args.results.parent.mkdir(parents=True, exist_ok=True)
    if args.restart:
        args.results.unlink(missing_ok=True)
    outcomes = load(args.results)

    def done(stage, case, samples):
        outcome = outcomes.get((stage, str(case)))
        if outcome is None or surprises(case, outcome, stage):
            return False
        return outcome["samples"] is None or (samples is not None and outcome["samples"] >= samples)

    def limit(stage, case):
        """A smaller run must not pass for lack of the sample that failed."""
        limits = [args.samples, outcomes.get((stage, str(case)), {}).get("samples", args.samples)]
        return None if None in limits else max(limits)

    failed = 0
    for stage in args.stages:
        due = [case for case in cases_of(stage, cases) if not done(stage, case, args.samples)]
        print(f"{stage}: {len(due)} of {len(cases_of(stage, cases))} cases to run", flush=True)
        jobs = [(case, options_for(stage, case, limit(stage, case))) for case in due]
        # One stage's programs nearly fill a cache.
        cache = args.cache and os.path.join(args.cache, stage)
        environment = ENVIRONMENT | STAGES[stage] | {"TORCH_TPU_CACHE_DIR": cache}
        quick = args.quick or stage not in OPTIMISED_STAGES
        for case, outcome in run_in_parallel(jobs, args.jobs, environment, quick):
            outcomes[stage, str(case)] = outcome = {"samples": limit(stage, case)} | outcome
            with args.results.open("a") as results:
                results.write("\n" + json.dumps([stage, str(case), outcome]))
            found = surprises(case, outcome, stage)
            failed += bool(found)
            for surprise in found:
                print(f"{stage} {case}, {surprise}\n", flush=True)
        ran = {case: outcomes.get((stage, str(case))) for case in cases_of(stage, everything)}
        finished = all(outcome and "trials" in outcome for outcome in ran.values())
        if finished and stage in USUAL_STAGES and not args.quick:
            print(f"Wrote {report.write(stage, ran, ROOT / 'docs' / 'operators.md')}")
    print(f"{failed} cases did not go as expected")
    if not args.quick and all(
        done(stage, case, args.samples)
        for stage in USUAL_STAGES
        for case in cases_of(stage, everything)
    ):
        args.results.rename(args.results.with_suffix(".finished"))
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
