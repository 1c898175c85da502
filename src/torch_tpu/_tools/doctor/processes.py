"""The checks that take other processes."""

import contextlib
import datetime
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from torch_tpu import _C, tpu
from torch_tpu._runtime import config, plugins
from torch_tpu_autoload import count_chips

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


def _as_a_rank(rank: int, ranks: int, folder: Path) -> None:
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("tpu_dist", (folder / "store").as_uri(), timeout, ranks, rank)
    everyone = torch.arange(ranks * ranks).view(ranks, ranks)  # a row for each rank
    for dtype in (torch.float32, torch.int64, torch.float64):
        x = everyone[rank].to("tpu", dtype)
        total, root, swapped = x.clone(), x.clone(), torch.empty_like(x)
        gathered, share = [torch.empty_like(x) for _ in range(ranks)], x.new_empty(1)
        with tpu.distributed.spmd_safe():
            dist.all_reduce(total)
            dist.broadcast(root, ranks - 1)
            dist.all_to_all_single(swapped, x)
            dist.all_gather(gathered, x)
            dist.reduce_scatter(share, list(x.split(1)))
        sums = everyone.sum(0)
        wanted = torch.cat([sums, everyone[-1], everyone[:, rank], *everyone, sums[rank, None]])
        found = torch.cat([each.cpu() for each in (total, root, swapped, *gathered, share)])
        if found.tolist() != wanted.tolist():
            raise RuntimeError(
                f"rank {rank} has {found.tolist()} in {dtype}, not {wanted.tolist()}"
            )
    (folder / f"{rank}.id").write_text(str(_C.device_id(0)))
    dist.destroy_process_group()


def collectives() -> str:
    settings = config.read()
    on_chips = plugins.may_be_libtpu(settings) and count_chips() > 0
    ranks = plugins.expected_devices(settings) if on_chips else 2
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_as_a_rank, (ranks, Path(folder)), ranks)
        ids = [int(Path(folder, f"{rank}.id").read_text()) for rank in range(ranks)]
    if on_chips and len(set(ids)) < ranks:
        raise RuntimeError(f"the ranks' devices {ids} did not form a slice")
    if ranks == 1:
        return "this host has one device, so none went between chips"
    where = f"on the devices {ids}" if on_chips else "through the host"
    return f"five kinds in three dtypes, between {ranks} processes, {where}"
