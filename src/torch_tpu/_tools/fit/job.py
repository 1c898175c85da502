"""Has this process stand for the first rank of a script that torchrun would start."""

import contextlib
import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.distributed import distributed_c10d

from torch_tpu._runtime import observers, process_group, startup
from torch_tpu_autoload.chips import CHIPS

_CHIPS_OF_A_HOST = 4
#: DDP's defaults, for the first bucket and for the others.
_BUCKET_BYTES = [1 << 20, 25 << 20]


class ScriptError(RuntimeError):
    """The script cannot be estimated in the way that was asked."""


def _variables(chip: str, chips: int) -> dict[str, str]:
    ranks, local = (n * CHIPS[chip].devices for n in (chips, min(chips, _CHIPS_OF_A_HOST)))
    values: dict[str, object] = dict.fromkeys(["RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"], 0)
    values |= {"WORLD_SIZE": ranks, "ROLE_WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": local}
    values |= {"GROUP_WORLD_SIZE": -(-ranks // local), "TORCHELASTIC_RUN_ID": "estimate"}
    values |= {"MASTER_ADDR": "localhost", "MASTER_PORT": 29500}  # nothing connects to them
    return {name: str(value) for name, value in values.items()}


@contextlib.contextmanager
def _ddp_without_handshakes() -> Iterator[None]:
    """DDP compares shapes and buckets by collectives on the device, which would read as zeros.

    So it starts with the buckets that it would otherwise make after its first step.
    """

    def bucketed(assign: Any) -> Any:
        return lambda weights, limits, *rest: assign(
            weights, _BUCKET_BYTES if limits == [sys.maxsize] else limits, *rest
        )

    with (
        mock.patch.object(dist, "_verify_params_across_processes", return_value=None),
        mock.patch.object(dist.Reducer, "_rebuild_buckets", return_value=False),
        observers.replaced(dist, "_compute_bucket_assignment_by_size", bucketed),
    ):
        yield


@contextlib.contextmanager
def standing_in(chip: str, chips: int, may_be_alone: bool = False) -> Iterator[None]:
    """Every group that the block makes is a stand-in, and is gone afterwards."""
    ranks, made = chips * CHIPS[chip].devices, []

    def meet(_url: str, rank: int = -1, world_size: int = -1, **_: Any) -> Iterator[Any]:
        if world_size not in (-1, ranks):
            raise ScriptError(
                f"The script asks for {world_size} ranks, but --chips {chips} of {chip} has "
                f"{ranks}. Have it read WORLD_SIZE, or change --chips."
            )
        yield dist.HashStore(), max(rank, 0), ranks

    def as_stand_in(make_group: Any) -> Any:
        def make(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(make_group).bind(*args, **kwargs)
            if "nccl" in given.arguments["backend"]:
                raise ScriptError('The script asks for NCCL. A TPU has the backend "tpu_dist".')
            given.arguments["backend"] = dist.Backend(process_group.STAND_IN)
            made.append(True)
            return make_group(*given.args, **given.kwargs)

        return make

    startup.start()  # as a lone process, which waits for no others
    with (
        mock.patch.dict(os.environ, _variables(chip, chips)),
        observers.replaced(distributed_c10d, "rendezvous", lambda _: meet),
        observers.replaced(distributed_c10d, "_new_process_group_helper", as_stand_in),
        _ddp_without_handshakes(),
    ):
        try:
            yield
        finally:
            if made and dist.is_initialized():
                dist.destroy_process_group()
    if not (made or may_be_alone) and ranks > 1:
        raise ScriptError(
            f"With --chips {chips} the script must call init_process_group or init_device_mesh, "
            "and it did not. Leave --chips out to estimate it on one chip."
        )
