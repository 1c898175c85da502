"""What the device adds to `torch.distributed`."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from torch_tpu import _C
from torch_tpu._runtime import process_group, torus
from torch_tpu.tpu._modes import fusing_collectives

__all__ = ["init_device_mesh", "init_stand_in", "spmd_safe"]


@contextlib.contextmanager
def spmd_safe() -> Iterator[None]:
    """Says that every rank runs the same ops on the same shapes, and reads at the same places.

    Collectives in the block, and in its backward passes, then join the program around them.
    """
    with fusing_collectives(_C.SPMD_KEY):
        yield


def init_device_mesh(
    mesh_shape: Sequence[int], *, mesh_dim_names: tuple[str, ...] | None = None
) -> DeviceMesh:
    """As PyTorch's, but a group's chips are neighbours on the slice, above all the last axis's.

    Ranks are then not in order, so take a rank's share of the data from `mesh.get_local_rank`.
    """
    if not dist.is_initialized():
        dist.init_process_group()
    size = dist.get_world_size()
    if math.prod(mesh_shape) != size or min(mesh_shape, default=0) < 1:
        raise ValueError(
            f"A mesh of shape {tuple(mesh_shape)} does not have the job's {size} ranks"
        )
    ranks = None
    if dist.get_backend() != process_group.STAND_IN and _C.platform() == "tpu":
        coords: list[Any] = [None] * size
        dist.all_gather_object(coords, _C.device_coords(_C.current_device()))
        ranks = torus.arranged(mesh_shape, coords)
        if ranks is None:
            warnings.warn(
                f"torch_tpu: the ranks' chips ({coords}) make no mesh of shape "
                f"{tuple(mesh_shape)} that follows the torus, so the ranks keep their order.",
                stacklevel=2,
            )
    if ranks is None:
        ranks = torch.arange(size, device="cpu").view(tuple(mesh_shape))
    return DeviceMesh("tpu", ranks, mesh_dim_names=mesh_dim_names)


def init_stand_in(world_size: int, rank: int = 0) -> None:
    """Makes a default process group in which this process alone stands for one rank.

    `torch_tpu.estimate` then compiles its collectives for a slice of that size. Outside an estimate
    they give what they would if every rank held the same values.
    """
    dist.init_process_group(
        process_group.STAND_IN, store=dist.HashStore(), rank=rank, world_size=world_size
    )
