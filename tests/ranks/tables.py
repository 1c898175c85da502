"""Embedding tables with sparse gradients, sharded by rows or under DDP, against the CPU."""

import functools

import torch
import torch.distributed as dist
from support import assert_matches, count
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

from ranks.parallelism import seeded

ROWS, STEPS = 11, 4
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "adagrad": functools.partial(torch.optim.Adagrad, lr=0.1),
    "adam": functools.partial(torch.optim.SparseAdam, lr=0.1),
}
TABLES = {
    "plain": functools.partial(nn.Embedding, sparse=True),
    "weighted": functools.partial(nn.EmbeddingBag, mode="sum", sparse=True),
    "mean": functools.partial(nn.EmbeddingBag, mode="mean", sparse=True, padding_idx=2),
    "max": functools.partial(nn.EmbeddingBag, mode="max"),
}


def table_of(kind):
    with seeded():
        return TABLES[kind](ROWS, 3)


def ids_of(step, length=6):
    """The third step names no row of the last shard."""
    generator = torch.Generator().manual_seed(step)
    return torch.randint(3 if step == 2 else ROWS, (length,), generator=generator)


def train(table, kind, name, device):
    optimizer = OPTIMIZERS[name](list(table.parameters()))
    factors = torch.linspace(1, 2, 6).to(device).requires_grad_()
    extra = {"plain": [], "weighted": [factors]}.get(kind, [])
    offsets = [] if kind == "plain" else [torch.tensor([0, 2, 2]).to(device)]
    for step in range(STEPS):
        optimizer.zero_grad()
        for part in (0, 10):
            rows = table(ids_of(step + part * (step != 2)).to(device), *offsets, *extra)
            getattr(rows, "full_tensor", lambda rows=rows: rows)().sin().sum().backward()
        assert table.weight.grad.is_sparse == table.sparse
        optimizer.step()
    return getattr(table.weight, "full_tensor", lambda: table.weight)(), factors.grad


def sharded(kind, name, _folder):
    mesh = init_device_mesh("tpu", (dist.get_world_size(),))
    table = table_of(kind).to("tpu")
    if kind == "plain":
        parallelize_module(table, mesh, RowwiseParallel(input_layouts=Replicate()))
    else:
        table.weight = nn.Parameter(distribute_tensor(table.weight, mesh, [Shard(0)]))
    assert len(table.weight.to_local()) < ROWS
    assert_matches(train(table, kind, name, "tpu"), train(table_of(kind), kind, name, "cpu"))
    assert not count("cpu_fallbacks")


def under_ddp(_folder):
    """Each rank has another number of entries."""
    size = dist.get_world_size()
    ours, theirs = (
        nn.parallel.DistributedDataParallel(table_of("plain").to("tpu")),
        table_of("plain"),
    )
    for step in range(STEPS):
        batches = [ids_of(step + rank, 3 + 2 * rank) for rank in range(size)]
        ours(batches[dist.get_rank()].to("tpu")).sin().sum().backward()
        (theirs(torch.cat(batches)).sin().sum() / size).backward()
        for model in (ours, theirs):
            OPTIMIZERS["sgd"](model.parameters()).step()
            model.zero_grad()
    assert_matches(ours.module.weight, theirs.weight)


CHECKS = {"table-ddp": under_ddp} | {
    f"table-{kind}-{name}": functools.partial(sharded, kind, name)
    for kind, names in {
        "plain": OPTIMIZERS,
        "weighted": ["sgd", "adam"],
        "mean": ["adagrad"],
        "max": ["sgd"],
    }.items()
    for name in names
}
