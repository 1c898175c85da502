"""Makes the checks: a few in this process, or all of them, each in a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from torch_tpu._tools.doctor import checks
from torch_tpu._tools.doctor.checks import Outcome

#: For the whole run, for one check, and what is kept back for each check that is still to come.
TOTAL_SECONDS, CHECK_SECONDS, _RESERVED_SECONDS = 570, 120, 12
_MOST_LOG_CHARACTERS = 20_000
_SETTINGS = ("TPU_", "TORCH_TPU_", "LIBTPU_", "CLOUD_TPU_", "XLA_", "JAX_")
# These start no plugin. The others must leave the chips free for the next process.
_IN_THIS_PROCESS = ("versions", "patches", "chips", "cache")


def _describe(name: str, outcome: Outcome) -> str:
    text = outcome.text if outcome.passed else f"{outcome.text}\n{checks.FULL[name].remedy}"
    first, _, rest = text.partition("\n")
    line = f"{'ok  ' if outcome.passed else 'FAIL'}  {name}: {first}"
    return f"{line}\n{textwrap.indent(rest, ' ' * 6)}" if rest else line


def _in_a_process(name: str, seconds: float) -> tuple[Outcome, str]:
    """Also gives what it printed. It compiles everything afresh."""
    environment = {"TORCH_TPU_TIMEOUT": "60", **os.environ, "TORCH_TPU_CACHE_DIR": ""}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+b") as log:
        result = Path(folder, "outcome")
        process = subprocess.Popen(
            [sys.executable, "-m", checks.__name__, name, result],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
            outcome = Outcome(False, f"its process ended with the status {status}")
            if status == 0 and result.exists():
                outcome = Outcome(*json.loads(result.read_text()))
        except subprocess.TimeoutExpired:
            outcome = Outcome(False, f"it did not finish in {seconds:.0f} s")
            process.send_signal(signal.SIGUSR1)
            time.sleep(0.5)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its own children too
            process.wait()
        log.seek(0)
        return outcome, log.read().decode(errors="replace")[-_MOST_LOG_CHARACTERS:]


def quick() -> bool:
    """Prints a line for each check, and gives whether all passed."""
    passed = True
    for name in checks.QUICK:
        outcome = checks.attempt(name)
        print(_describe(name, outcome), flush=True)
        passed &= outcome.passed
        if name == "plugin" and not outcome.passed:
            break
    return passed


def full(path: Path, names: list[str]) -> bool:
    """The same for these checks. The file has each outcome as soon as it is known."""
    start, failed = time.monotonic(), []
    with path.open("w", encoding="utf-8", errors="backslashreplace", buffering=1) as report:
        report.write(f"python -m torch_tpu doctor --full, {time.strftime('%Y-%m-%d %H:%M %Z')}\n")
        for name in sorted(name for name in os.environ if name.startswith(_SETTINGS)):
            report.write(f"{name}={os.environ[name]}\n")
        for done, name in enumerate(names, 1):
            began = time.monotonic()
            left = TOTAL_SECONDS - (began - start) - _RESERVED_SECONDS * (len(names) - done)
            if name in _IN_THIS_PROCESS:
                outcome, log = checks.attempt(name), ""
            else:
                outcome, log = _in_a_process(name, min(CHECK_SECONDS, left))
            print(_describe(name, outcome), flush=True)
            report.write(
                f"\n{_describe(name, outcome)}\n      ({time.monotonic() - began:.1f} s)\n"
            )
            report.write(textwrap.indent(log, "      | "))
            failed += [] if outcome.passed else [name]
            if failed[-1:] == ["plugin"]:
                break
        summary = f"Failed: {', '.join(failed)}" if failed else f"All {len(names)} checks passed"
        summary += f", in {time.monotonic() - start:.0f} s."
        report.write(f"\n{summary}\n")
    print(f"{summary} The report is {path}")
    return not failed
