"""What the device adds to `torch.distributed`."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist

from torch_tpu import _C
from torch_tpu._runtime import process_group
from torch_tpu.tpu._modes import in_context

__all__ = ["init_stand_in", "spmd_safe"]

_IN_FORCE = object()
_C.set_spmd_object(_IN_FORCE)


@contextlib.contextmanager
def spmd_safe() -> Iterator[None]:
    """Says that every rank runs the same ops on the same shapes, and reads at the same places.

    Collectives in the block, and in its backward passes, then join the program around them.
    """
    _C.launch_pending(_C.current_device())
    with in_context(_C.SPMD_KEY, _IN_FORCE):
        yield
    _C.launch_pending(_C.current_device())


def init_stand_in(world_size: int, rank: int = 0) -> None:
    """Makes a default process group in which this process alone stands for one rank.

    `torch_tpu.estimate` then compiles its collectives for a slice of that size. Outside an estimate
    they give what they would if every rank held the same values.
    """
    dist.init_process_group(
        process_group.STAND_IN, store=dist.HashStore(), rank=rank, world_size=world_size
    )
