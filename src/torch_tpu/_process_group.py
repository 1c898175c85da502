"""The c10d backend named "tpu_dist"."""

import json
import os
import uuid
from typing import Any

import torch.distributed as dist

from torch_tpu import _C

STAND_IN = "tpu_stand_in"
_PROCESS = uuid.uuid4().hex


def _device_ids(store: dist.Store, rank: int, size: int) -> list[int] | None:
    """Those of the ranks' devices, if the plugin has collectives between them."""
    process = f"{_PROCESS}/{os.getpid()}"
    store.set(f"device/{rank}", json.dumps([process, _C.device_id(_C.current_device())]))
    found = store.multi_get([f"device/{each}" for each in range(size)])
    processes, ids = zip(*map(json.loads, found), strict=True)
    in_reach = _C.platform() == "tpu" or set(processes) == {process}
    if in_reach and len(set(ids)) < size:
        raise RuntimeError(
            f"The ranks have the devices {list(ids)}, and each needs its own. Start them with "
            "torchrun, or have each thread call torch.tpu.set_device first."
        )
    return list(ids) if in_reach else None


def _create(options: Any, _own_options: Any) -> Any:
    store, rank, size = options.store, options.group_rank, options.group_size
    devices = _device_ids(store, rank, size)
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("host", store), rank, size, options.timeout)
    return _C.make_backend(gloo, options.group_id, devices)


def _create_stand_in(options: Any, _own_options: Any) -> Any:
    devices = options.global_ranks_in_group or range(options.group_size)
    return _C.make_stand_in(options.group_rank, devices)


def register() -> None:
    for name, create in [("tpu_dist", _create), ("tpu", _create), (STAND_IN, _create_stand_in)]:
        dist.Backend.register_backend(name, create, extended_api=True, devices=["cpu", "tpu"])
    dist.Backend.default_device_backend_map["tpu"] = "tpu_dist"
