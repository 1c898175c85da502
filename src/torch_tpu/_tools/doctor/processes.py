"""The checks that take other processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from torch_tpu import tpu

_CACHED = """
import json, torch, torch_tpu
value = (torch.arange(5).to("tpu") * 2).sum().item()
print(json.dumps([value, *map(torch.tpu.stats().get, ("compiles", "disk_cache_hits"))]))
"""


def warm_start() -> str:
    with tempfile.TemporaryDirectory() as folder:
        command, environment = [sys.executable, "-c", _CACHED], {"TORCH_TPU_CACHE_DIR": folder}
        runs = [subprocess.check_output(command, env=os.environ | environment) for _ in range(2)]
    found = [json.loads(printed.splitlines()[-1]) for printed in runs]
    if found != [[20, 1, 0], [20, 0, 1]]:
        raise RuntimeError(f"two runs had the values, compiles and cache hits {found}")
    return "a second process loaded the first one's program"


def _feed_from_workers(method: str) -> None:
    rows, total = torch.arange(48.0).view(16, 3), torch.zeros(3).to("tpu")
    options: dict[str, Any] = {"pin_memory": True, "multiprocessing_context": method}
    for (batch,) in DataLoader(TensorDataset(rows), 4, num_workers=1, **options):
        total += batch.to("tpu", non_blocking=True).sum(0)
    if not torch.equal(total.cpu(), rows.sum(0)):
        raise RuntimeError(f"batches from a worker that was started by {method} came out wrong")


def _use_in_a_forked_child() -> None:
    if (child := os.fork()) == 0:
        try:
            torch.ones(1, device="tpu")
        except RuntimeError:
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1] != 0:
        raise RuntimeError("a forked child got no error from the device")


def _interrupt_a_read() -> None:
    x = expected = torch.linspace(0, 1, 7)
    x = x.to("tpu")
    for _ in range(40):
        x, expected = (each.cumsum(0).flip(0) * 0.25 for each in (x, expected))
    launches = tpu.stats()["launches"]
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.03)
        x.cpu()
        signal.setitimer(signal.ITIMER_REAL, 0)
    if tpu.stats()["launches"] != launches:
        raise RuntimeError("a signal did not end the wait for a compile")
    if not torch.allclose(x.cpu(), expected, rtol=1e-4):
        raise RuntimeError("a read that was interrupted gave wrong values afterwards")


def workers_and_signals() -> str:
    tpu.init()
    for method in ("fork", "spawn"):
        _feed_from_workers(method)
    _use_in_a_forked_child()
    _interrupt_a_read()
    # libtpu installs handlers of its own, and sends itself SIGPROF.
    caught = []
    signal.signal(signal.SIGTERM, lambda *_: caught.append(True))
    signal.signal(signal.SIGPROF, signal.getsignal(signal.SIGPROF))
    for each in (signal.SIGPROF, signal.SIGTERM):
        signal.raise_signal(each)
    if not caught or (torch.ones(2).to("tpu") + 1).tolist() != [2, 2]:
        raise RuntimeError("a handler for SIGTERM did not run, or the device failed after it")
    return "forked and spawned loaders, a forked child, an interrupt, SIGPROF and SIGTERM"
