"""Runs the zoo on the strict plugin. A whole run writes the tables in docs/models.md."""

import argparse
import os
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from conformance.workers import ON_STRICT, run_in_parallel
from pages import rewrite, table

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
ENVIRONMENT = {"TORCH_TPU_FALLBACK": "error", "TORCH_TPU_CACHE_DIR": "", "TPU_SKIP_MDS_QUERY": "1"}


def parse():
    parser = argparse.ArgumentParser("python -m zoo", description=__doc__)
    parser.add_argument("names", nargs="*", help="such as llama; default: all")
    parser.add_argument("--target", help="rehearse for this chip instead, which needs libtpu")
    parser.add_argument("--detectors", action="store_true", help="only these; needs torchvision")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    return parser.parse_args()


def row(name, domain, outcome):
    errors = [outcome.get("errors", {}).get(aspect) for aspect in ("forward", "backward")]
    result = "; ".join(outcome["failures"]).replace("run", "raises") or "passes"
    cells = ["" if error is None else f"{error:.0e}" for error in errors]
    return [f"`{name}`", domain, result, *cells, outcome.get("launches", 0)]


def training_row(name, outcome):
    error = outcome.get("errors", {}).get("losses")
    result = "; ".join(outcome["failures"].values()) or "passes"
    counts = (outcome.get(each, 0) for each in ("programs", "launches"))
    return [f"`{name}`", result, "" if error is None else f"{error:.0e}", *counts]


def train(names, workers, environment, part):
    """A whole run of one `part` writes its table. It says whether any failed."""
    from zoo.check import Training
    from zoo.trainings import MANY_PROGRAMS

    rows, failed = [], False
    jobs = [(Training(name), {}) for name in names]
    for (name,), outcome in run_in_parallel(jobs, workers, environment):
        rows.append(training_row(name, outcome))
        failed |= bool(
            outcome["failures"].keys() - ({"programs"} if name in MANY_PROGRAMS else set())
        )
        print(*rows[-1], f"({outcome['seconds']:.0f} s)", flush=True)
    if part:
        header = ["Model", "Result", "Losses", "Programs", "Launches"]
        rewrite(PAGE, "zoo", [f"With {versions('torch')}.", table(header, rows)], part)
    return failed


def versions(*packages):
    return ", ".join(f"{name} {version(name).partition('+')[0]}" for name in packages)


def paragraphs(rows):
    passed = Counter(domain for _, domain, result, *_ in rows if result == "passes")
    return [
        f"With {versions('torch', 'transformers', 'diffusers')}. "
        f"{passed.total()} of {len(rows)} pass: "
        f"{', '.join(f'{count} {domain}' for domain, count in passed.items())}.",
        table(["Architecture", "Domain", "Result", "Outputs", "Gradients", "Launches"], rows),
    ]


def main():
    args = parse()
    os.environ.setdefault("TORCH_TPU_PLATFORM", "cpu")
    # The workers import this module too, and must not load torch before they are set up.
    from zoo.architectures import ARCHITECTURES
    from zoo.check import ILL_CONDITIONED, Architecture
    from zoo.trainings import DETECTORS, TRAININGS

    loops = DETECTORS if args.detectors else TRAININGS
    architectures = {} if args.detectors else ARCHITECTURES
    if unknown := sorted(set(args.names) - architectures.keys() - loops.keys()):
        sys.exit(f"The zoo has no {', '.join(unknown)}")
    jobs = [(Architecture(name), {}) for name in args.names or architectures if name not in loops]
    environment = ENVIRONMENT | ({"TORCH_TPU_TARGET": args.target} if args.target else ON_STRICT)
    rows, failed = [], False
    for (name,), outcome in run_in_parallel(jobs, args.jobs, environment):
        rows.append(row(name, ARCHITECTURES[name][0].domain, outcome))
        # Such a miss follows the CPU's own rounding, which differs between processors.
        reported_only = {"backward"} if name in ILL_CONDITIONED else set()
        failed |= bool(outcome["failures"].keys() - reported_only)
        print(*rows[-1], f"({outcome['seconds']:.0f} s)", *outcome["failures"].values(), flush=True)
    is_whole = not args.names and not args.target
    if is_whole and rows:
        print(f"Wrote {rewrite(PAGE, 'zoo', paragraphs(rows))}")
    part = ("detectors" if args.detectors else "trainings") * is_whole
    failed |= train([x for x in args.names or loops if x in loops], args.jobs, environment, part)
    sys.exit(failed)


if __name__ == "__main__":
    main()
