"""The c10d backend named "tpu_dist"."""

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_tpu import _C
from torch_tpu._runtime import config, jobs, plugins, startup

STAND_IN = "tpu_stand_in"
#: The id of each rank's device in a stand-in group, where that is not the rank.
STAND_IN_IDS: dict[int, int] = {}
#: Each is called once, when a group is made.
on_group: list[Callable[[], None]] = []
_telling = threading.Lock()


def _start_as_a_rank(store: dist.Store, rank: int, size: int, timeout: float) -> None:
    """Without torchrun, the first group is what says which of its host's chips a process has."""
    settings = config.read()
    if settings.local_ranks and "RANK" in os.environ:
        return
    if _C.started():
        jobs.introduce(store, rank)
        return
    job = jobs.from_group(store, rank, size, timeout)
    one_cpu_device = plugins.choose(settings) == "cpu" and settings.cpu_devices == 1
    if plugins.may_be_libtpu(settings) or one_cpu_device:
        startup.start(job)


def _device_ids(store: dist.Store, rank: int, size: int, timeout: float) -> list[int] | None:
    """Those of the ranks' devices, if the plugin has collectives between them."""
    own = [jobs.this_process(), _C.device_id(_C.current_device())]
    found = jobs.gather(store, rank, size, own, "start their devices", timeout)
    processes, ids = zip(*found, strict=True)
    in_reach = _C.platform() == "tpu" or len(set(processes)) == 1
    if not in_reach or len(set(ids)) == size:
        return list(ids) if in_reach else None
    if len(set(processes)) < size:
        raise RuntimeError(
            f"The ranks have the devices {list(ids)}, and each needs its own. Start them with "
            "torchrun, or have each thread call torch.tpu.set_device first."
        )
    warnings.warn(
        f"torch_tpu: the ranks' devices ({list(ids)}) are not those of one slice, so collectives "
        "go through the host. Call init_process_group before the device's first use.",
        stacklevel=1,
    )
    return None


def _create(options: Any, _own_options: Any) -> Any:
    store, rank, size = options.store, options.group_rank, options.group_size
    timeout = options.timeout.total_seconds()
    _start_as_a_rank(store, rank, size, timeout)
    devices = _device_ids(store, rank, size, timeout)
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("host", store), rank, size, options.timeout)
    return _C.make_backend(gloo, options.group_id, devices, options.timeout)


def _create_stand_in(options: Any, _own_options: Any) -> Any:
    ranks = options.global_ranks_in_group or range(options.group_size)
    return _C.make_stand_in(options.group_rank, [STAND_IN_IDS.get(rank, rank) for rank in ranks])


def _with_listeners(create: Callable[..., Any]) -> Callable[..., Any]:
    def create_and_tell(*options: Any) -> Any:
        with _telling:
            while on_group:
                on_group.pop()()
        return create(*options)

    return create_and_tell


def register() -> None:
    for name, create in [("tpu_dist", _create), ("tpu", _create), (STAND_IN, _create_stand_in)]:
        dist.Backend.register_backend(
            name, _with_listeners(create), extended_api=True, devices=["cpu", "tpu"]
        )
    dist.Backend.default_device_backend_map["tpu"] = "tpu_dist"
