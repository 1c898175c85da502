"""A small transformer under DDP, FSDP2 and tensor parallelism, against one process on the CPU."""

import contextlib
import functools
import os
import signal
import threading

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from support import assert_matches, count
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ranks.collectives import in_threads

STEPS, BATCH, LENGTH, WIDTH, HEAD, VOCAB = 6, 8, 6, 16, 4, 32
_seeding = threading.Lock()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        y = self.norm(x)
        heads = [f(y).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v)]
        y = getattr(self, "attend", F.scaled_dot_product_attention)(*heads, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(x)))


@contextlib.contextmanager
def seeded():
    with _seeding:
        torch.default_generator.manual_seed(0)
        yield


def transformer():
    with seeded():
        return nn.Sequential(nn.Embedding(VOCAB, WIDTH), Block(), nn.Linear(WIDTH, VOCAB))


def optimizer_of(model):
    # A foreach step cannot take DTensors and plain tensors together.
    return torch.optim.AdamW(
        model.parameters(), 1e-2, foreach=len(set(map(type, model.parameters()))) == 1
    )


def step(model, optimizer, number, device="tpu", shard=0, shards=1):
    text = torch.randint(
        VOCAB, (BATCH, LENGTH), generator=torch.Generator().manual_seed(number % 2)
    )
    text = text.chunk(shards)[shard].to(device)
    loss = F.cross_entropy(model(text).flatten(0, 1), text.roll(1, 1).flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def expected_losses():
    model = transformer()
    optimizer = optimizer_of(model)
    return torch.stack([step(model, optimizer, number, "cpu") for number in range(STEPS)])


def mean_over_ranks(losses):
    losses = torch.stack(losses)
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    return losses


def split_tensors(model, mesh):
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    parallelize_module(model[1], mesh, plan | {name: RowwiseParallel() for name in ("out", "down")})


def shard(model, mesh, **options):
    fully_shard(model[1], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def parallel(kind):
    """The model, and which of how many shares of each batch it gets."""
    rank, size, model = dist.get_rank(), dist.get_world_size(), transformer().to("tpu")
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model, [torch.tpu.current_device()]), rank, size
    if kind == "fsdp":
        return shard(model, init_device_mesh("tpu", (size,))), rank, size
    if kind == "tp":
        split_tensors(model, init_device_mesh("tpu", (size,)))
        return model, 0, 1
    mesh = init_device_mesh("tpu", (size // 2, 2), mesh_dim_names=("data", "tensor"))
    split_tensors(model, mesh["tensor"])
    return shard(model, mesh["data"]), rank // 2, size // 2


def train(kind, way, _folder):
    model, share, shares = parallel(kind)
    optimizer, losses = optimizer_of(model), []
    if way == "compiled":
        with _seeding:
            torch.compiler.reset()
        dist.barrier()
        (model if kind in ("ddp", "tp") else model[1]).compile()
    for number in range(STEPS):
        with torch.tpu.distributed.spmd_safe() if way == "fused" else contextlib.nullcontext():
            losses.append(step(model, optimizer, number, "tpu", share, shares))
        losses[-1].item()
        if in_threads():  # which share the count
            dist.barrier()
        if number == 3:
            compiles = count("compiles")
    assert count("compiles") == compiles
    dist.barrier()
    assert_matches(mean_over_ranks(losses), expected_losses(), rtol=1e-4, atol=0)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(folder):
    model, share, shares = parallel("fsdp")
    optimizer = optimizer_of(model)
    for number in range(3):
        step(model, optimizer, number, "tpu", share, shares)
    held = [
        *model.parameters(),
        *(x for each in optimizer.state.values() for x in each.values() if x.dim()),
    ]
    whole = 3 * sum(p.nbytes for p in transformer().parameters())
    assert sum(x.to_local().untyped_storage().nbytes() for x in held) == whole // shares
    checkpoint.save(state_of(model, optimizer), checkpoint_id=folder / "step-3")


class PreemptedWriter(checkpoint.FileSystemWriter):
    def write_data(self, *args):
        super().write_data(*args).wait()
        os.kill(os.getpid(), signal.SIGKILL)


def die_while_saving(folder):
    """Training goes on during each save. That of step 3 finishes, and that of step 5 does not."""
    model, share, shares = parallel("fsdp")
    optimizer = optimizer_of(model)
    writers, saving = {3: checkpoint.FileSystemWriter, 5: PreemptedWriter}, None
    for number in range(STEPS):
        if number in writers:
            if saving:
                saving.result()
            saving = checkpoint.async_save(
                state_of(model, optimizer),
                storage_writer=writers[number](folder / f"step-{number}"),
            )
        step(model, optimizer, number, "tpu", share, shares).item()
    saving.result()


def resume(folder):
    model, share, shares = parallel("fsdp")
    optimizer = optimizer_of(model)
    state = state_of(model, optimizer)
    last_whole = max(folder.glob("step-*/.metadata")).parent
    checkpoint.load(state, checkpoint_id=last_whole)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    losses = [step(model, optimizer, number, "tpu", share, shares) for number in range(3, STEPS)]
    assert_matches(mean_over_ranks(losses), expected_losses()[3:], rtol=1e-4, atol=0)


CHECKS = {"save": save, "die-while-saving": die_while_saving, "resume": resume} | {
    f"{kind}-{way}": functools.partial(train, kind, way)
    for kind in ("ddp", "fsdp", "tp", "mesh")
    for way in ("eager", "compiled", "fused")
}
