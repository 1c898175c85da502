"""What the tests share."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from torch_tpu import _C, _estimate
from torch_tpu._runtime import plugins

ROOT = Path(__file__).parent.parent
DEVICE = "tpu:0"
STRICT = ROOT / "build" / "strict_plugin.so"


def has_libtpu():
    given = os.environ.get("TPU_LIBRARY_PATH")
    return Path(given).name != STRICT.name if given else plugins.has_libtpu()


def count(name):
    return torch.tpu.stats()[name]


@contextlib.contextmanager
def in_parts():
    """Every program that can be is launched in parts."""
    _C.forget_programs()
    _C.set_parting(_C.Choice.always)
    try:
        yield
    finally:
        _C.set_parting(_C.Choice.as_needed)
        _C.forget_programs()


@contextlib.contextmanager
def evaluating_on_host():
    """Every read that the host can evaluate is taken for bookkeeping."""
    _C.set_host_evaluation(_C.Choice.always)
    try:
        yield
    finally:
        _C.set_host_evaluation(_C.Choice.as_needed)


def to_host(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), values)


def assert_matches(actual, expected, **tolerances):
    torch.testing.assert_close(to_host(actual), to_host(expected), equal_nan=True, **tolerances)


def assert_like_cpu(program, **tolerances):
    """`program(device)` gives the same tensors on the device as on the CPU."""
    torch.manual_seed(0)
    expected = program("cpu")
    torch.manual_seed(0)
    assert_matches(program(DEVICE), expected, **tolerances)


def start_script(source, imports="json, torch, torch_tpu", **environment):
    """Runs `source` in a new process. A variable given as None is unset."""
    merged = {**os.environ, **environment}
    merged["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests"), *sys.path])
    return subprocess.Popen(
        [sys.executable, "-c", f"import {imports}\n" + textwrap.dedent(source)],
        env={name: str(value) for name, value in merged.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish_script(process, timeout=900):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{stderr}"
    return subprocess.CompletedProcess(process.args, 0, stdout, stderr)


def run_script(source, **environment):
    return finish_script(start_script(source, **environment))


def on_strict(source, **environment):
    """Runs `source` on the strict plugin, with `os`, `pytest` and all of this module at hand."""
    header = "import os, pytest\nfrom support import *\n"
    return run_script(header + textwrap.dedent(source), TORCH_TPU_PLATFORM=STRICT, **environment)


def command(*arguments, cwd=None, status=0):
    """What `python -m torch_tpu` prints."""
    done = subprocess.run(
        [sys.executable, "-m", "torch_tpu", *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def script_result(source, **environment):
    """The JSON on the last line that `source` prints."""
    return json.loads(run_script(source, **environment).stdout.splitlines()[-1])


def program_text(step):
    """The StableHLO that a steady-state call of `step` launches on a TPU."""
    launches, _ = _estimate.record(step)
    return "\n".join(text for text, *_ in launches)
