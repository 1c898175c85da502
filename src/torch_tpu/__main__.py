"""Tools for scripts that use the tpu device."""

import argparse
import contextlib
import functools
import os
import re
import runpy
import sys
from pathlib import Path
from typing import Any

from torch_tpu._estimate.pricing import Size
from torch_tpu._runtime import slices
from torch_tpu._tools import fit
from torch_tpu._tools.check import check
from torch_tpu._tools.doctor import checks, installation, kernels, runner
from torch_tpu._tools.explain import explain
from torch_tpu._tools.fit.job import ScriptError
from torch_tpu._tools.precompile import QUIET_STEPS, precompile
from torch_tpu._tools.report import Report
from torch_tpu_autoload.chips import CHIPS


def _chips(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(CHIPS):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(CHIPS)}")
    return text.split(",")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _ids(text: str) -> list[int]:
    numbers = text.strip("[]").replace(",", " ").split()
    if not all(number.isdecimal() for number in numbers):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 0,2,1,3")
    return [int(number) for number in numbers]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m torch_tpu", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in {
        "explain": "run a script, and say why it is slow",
        "estimate": "say how a script's step would fit a TPU, without running it",
        "precompile": "fill the disk cache with a script's programs for a TPU, without running it",
        "check": "run a script's ops beside the CPU, and stop at the first NaN or difference",
    }.items():
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.add_argument(
            "script", type=Path, help="its own arguments follow, after -- if they clash"
        )
        if name in ("estimate", "precompile"):
            command.add_argument(
                "--chip",
                type=_chips,
                default=["v5e"],
                required=name == "precompile",
                help="such as v5e,v6e",
            )
            command.add_argument(
                "--chips", type=_positive, help="for a torchrun script, the size of its slice"
            )
        if name == "precompile":
            command.add_argument(
                "--quiet-steps",
                type=_positive,
                default=QUIET_STEPS,
                help="stop after so many steps in a row have needed no new program",
            )
            command.add_argument(
                "--device-ids",
                type=_ids,
                default=[],
                help="of the ranks' devices, if those are out of order",
            )
        if name == "estimate":
            # Scripts have a --batch-size of their own.
            command.add_argument("--step-batch-size", type=_positive, help="the samples of a step")
            command.add_argument("--step-tokens", type=_positive, help="the tokens of a step")
            command.add_argument(
                "--without-libtpu", action="store_false", dest="libtpu", help="skip its compiles"
            )
        if name in ("explain", "estimate"):
            command.add_argument("--html", type=Path, help="also write the report as a page")
            command.add_argument("--json", type=Path, help="also write the report as JSON")
    examination = commands.add_parser("doctor", help="check the installation")
    examination.add_argument(
        "--full", action="store_true", help="the acceptance run for a new chip"
    )
    examination.add_argument(
        "--only", action="append", choices=checks.FULL, metavar="CHECK", help="one check of those"
    )
    examination.add_argument(
        "--tune", action="store_true", help="then time the kernels' blocks, and keep the fastest"
    )
    examination.add_argument(
        "--output", type=Path, default=Path("torch_tpu_doctor.txt"), help="for that run's report"
    )
    commands.add_parser("cache", help="the disk cache").add_argument(
        "action", choices=["info", "clear"]
    )
    return parser


def _check_slices(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        parser.error(
            "with --chips one process stands for the whole job, so start it without torchrun"
        )
    for chip in args.chip:
        try:
            slices.topology_name(chip, args.chips * CHIPS[chip].devices)
        except ValueError as error:
            parser.error(f"argument --chips: {error}")


def _parse() -> argparse.Namespace:
    parser, given = _parser(), sys.argv[1:]
    split = given.index("--") if "--" in given else len(given)
    args, others = parser.parse_known_args(given[:split])
    args.arguments = others + given[split + 1 :]
    if "script" not in args and args.arguments:
        parser.error(f"unrecognized arguments: {' '.join(args.arguments)}")
    if "script" in args and not args.script.is_file():
        parser.error(f"there is no script {args.script}")
    if getattr(args, "chips", None):
        _check_slices(parser, args)
    return args


def _run(args: argparse.Namespace) -> dict[str, Any]:
    """As `python script` would."""
    sys.argv = [str(args.script), *args.arguments]
    sys.path[0] = str(args.script.absolute().parent)
    try:
        return runpy.run_path(str(args.script), run_name="__main__")
    except SystemExit as leaving:
        if leaving.code:
            raise
        return {}


def _show(report: Report, args: argparse.Namespace) -> None:
    for path, render in ((args.html, report.html), (args.json, report.json)):
        if path is not None:
            path.write_text(render(), encoding="utf-8")
    print(report)


def _estimate(args: argparse.Namespace) -> None:
    size = Size(args.step_batch_size, args.step_tokens)
    try:
        report = fit.Fit(functools.partial(_run, args), args.chip, size, args.libtpu, args.chips)
    except ScriptError as error:
        sys.exit(str(error))
    except (KeyError, ValueError) as error:
        if not args.chips and re.search(r"RANK\b|WORLD_SIZE", str(error)):
            error.add_note("To estimate a script that torchrun starts, give --chips.")
        raise
    _show(report, args)


def _precompile(args: argparse.Namespace) -> None:
    script = functools.partial(_run, args)
    for chip in args.chip:
        try:
            print(precompile(script, chip, args.chips, args.quiet_steps, args.device_ids))
        except ScriptError as error:
            sys.exit(str(error))


def _examine(args: argparse.Namespace) -> bool:
    if not (args.full or args.only):
        return runner.quick()
    try:
        args.output.open("a").close()
    except OSError as error:
        sys.exit(f"Cannot write the report ({error}). Choose another file with --output.")
    return runner.full(args.output, args.only or list(checks.FULL))


def main() -> int:
    args = _parse()
    if args.command == "doctor":
        passed = _examine(args)
        try:
            if passed and args.tune:
                kernels.tune()
        except RuntimeError as error:
            sys.exit(str(error))
        return 0 if passed else 1
    if args.command == "cache":
        for path in installation.cache_files() if args.action == "clear" else []:
            path.unlink(missing_ok=True)
        print(installation.describe_cache())
    elif args.command == "estimate":
        _estimate(args)
    elif args.command == "precompile":
        _precompile(args)
    elif args.command == "check":
        with check():
            _run(args)
    else:
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: _show(report, args))  # also after a failure or Ctrl-C
            report = stack.enter_context(explain())
            _run(args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
