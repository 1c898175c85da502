"""The check that takes a process for each chip."""

import copy
import datetime
import math
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from torch_tpu import _C, tpu
from torch_tpu._runtime import config, plugins
from torch_tpu_autoload import count_chips


def _each_kind(rank: int, ranks: int) -> None:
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


def _message(rank: int, ranks: int) -> None:
    sent = torch.arange(8192.0)
    if rank == 0:
        dist.send(sent.to("tpu"), ranks - 1)
    elif rank == ranks - 1:
        dist.recv(received := torch.empty_like(sent, device="tpu"), 0)
        if not torch.equal(received.cpu(), sent):
            raise RuntimeError("a message between two devices came out wrong")


def _sharded_steps(ranks: int) -> None:
    """On four ranks or more, its program has two groups. Weights go along either axis."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    shape = (2, ranks // 2) if ranks % 4 == 0 else (1, ranks)
    mesh = tpu.distributed.init_device_mesh(shape, mesh_dim_names=("copies", "shards"))
    torch.manual_seed(0)
    reference = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    model, x, losses = copy.deepcopy(reference).to("tpu"), torch.randn(8, 512), []
    for layer in list(model)[::2]:
        fully_shard(layer, mesh=mesh, shard_placement_fn=lambda _: Shard(1))
    for module in (*list(model)[1::2], model):
        fully_shard(module, mesh=mesh)
    for each, given in [(model, x.to("tpu")), (reference, x)]:
        optimizer = torch.optim.SGD(each.parameters(), 1)
        for _ in range(5):
            loss = each(given).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    if not math.isclose(*losses, rel_tol=1e-3):
        raise RuntimeError(f"FSDP2 reached a loss of {losses[0]}, and the CPU {losses[1]}")


def _as_a_rank(rank: int, ranks: int, folder: Path) -> None:
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("tpu_dist", (folder / "store").as_uri(), timeout, ranks, rank)
    _each_kind(rank, ranks)
    if ranks > 1:
        _message(rank, ranks)
        _sharded_steps(ranks)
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
    return f"five kinds in three dtypes, a message and FSDP2, between {ranks} processes, {where}"
