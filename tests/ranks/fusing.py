"""Steps whose collectives join their program with no annotation, and ranks that then differ."""

import contextlib
import copy
import functools
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import assert_matches
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import Shard

from ranks.collectives import everyone, in_threads, of
from ranks.parallelism import (
    BATCH,
    LENGTH,
    VOCAB,
    optimizer_of,
    parallel,
    seeded,
    shard,
    transformer,
)
from torch_tpu._interop.replays import Replayed

#: DDP makes its buckets anew in its second step.
WARM_UP = 4
CHECKS = {}


def check(function):
    CHECKS[function.__name__.replace("_", "-")] = function
    return function


def await_file(path):
    while not path.exists():
        time.sleep(0.01)


@contextlib.contextmanager
def counting():
    """Gives what each rank has done in the block. Threads share the counts."""
    found = {}
    dist.barrier()
    before = torch.tpu.stats()
    dist.barrier()
    yield found
    dist.barrier()
    sharing = dist.get_world_size() if in_threads() else 1
    for name in ("launches", "compiles", "disk_cache_hits", "unfused_collectives"):
        found[name] = (torch.tpu.stats()[name] - before[name]) / sharing
    found["programs"] = found.pop("compiles") + found.pop("disk_cache_hits")
    dist.barrier()


class Run:
    """One rank's training, beside that of one process on the CPU."""

    def __init__(self, kind, model=None, mesh=None, **options):
        self.reference = copy.deepcopy(model) if model else transformer()
        if model:
            self.share, self.shares = dist.get_rank(), dist.get_world_size()
            self.model = shard(model.to("tpu"), mesh, **options)
        else:
            self.model, self.share, self.shares = parallel(kind)
        self.optimizer, self.reference_optimizer = map(optimizer_of, (self.model, self.reference))
        self.losses, self.expected, self.batches = [], [], 0
        self.is_checked = True

    def forward(self, skipped=False):
        generator = torch.Generator().manual_seed(self.batches % 3)
        text = torch.randint(VOCAB, (BATCH, LENGTH), generator=generator)
        self.batches += 1
        labels = text.roll(1, 1)
        each = F.cross_entropy(self.reference(text).mT, labels, reduction="none")
        if not skipped:
            each.mean().backward()
        self.mean = each.mean().detach()
        self.expected.append(each.chunk(self.shares)[self.share].mean().detach())
        text, labels = (x.chunk(self.shares)[self.share].to("tpu") for x in (text, labels))
        loss = F.cross_entropy(self.model(text).flatten(0, 1), labels.flatten())
        self.losses.append(loss.detach())
        return loss

    def update(self):
        for optimizer in (self.optimizer, self.reference_optimizer):
            optimizer.step()
            optimizer.zero_grad()

    def step(self):
        self.forward().backward()
        self.update()

    def use_sgd(self):
        """Adam would magnify the rounding of gradients that are nearly zero."""
        self.optimizer, self.reference_optimizer = (
            torch.optim.SGD(each.parameters(), 0.1) for each in (self.model, self.reference)
        )
        return self

    def warm_up(self, step=None):
        for _ in range(WARM_UP + 1):
            (step or self.step)()
        return self

    def compare(self, found, expected, rtol=1e-4, atol=0):
        found = found.cpu()
        if self.is_checked:
            assert_matches(found, expected, rtol=rtol, atol=atol)

    def read(self):
        self.compare(self.losses[-1], self.expected[-1])

    def finish(self):
        found = torch.stack([loss.cpu() for loss in self.losses])
        self.compare(found, torch.stack(self.expected))


def assert_fused(run, step, launches=1):
    run.warm_up(step)
    with counting() as counts:
        for _ in range(3):
            step()
    expected = {"launches": 3 * launches, "programs": 0, "unfused_collectives": 0}
    assert counts == expected, counts
    run.finish()


def one_launch_a_step(kind, _folder):
    run = Run(kind)
    assert_fused(run, run.step)


CHECKS |= {
    f"{kind}-default": functools.partial(one_launch_a_step, kind)
    for kind in ("ddp", "fsdp", "tp", "mesh")
}


@check
def one_rank_logs_a_running_mean(_folder):
    run, total = Run("fsdp"), torch.zeros((), device="tpu")

    def step():
        run.step()
        total.add_(run.losses[-1])
        if dist.get_rank() == 0:
            run.read()
            assert_matches(total, sum(run.expected), rtol=1e-4, atol=0)

    assert_fused(run, step, launches=2)


@check
def gradients_are_accumulated_and_clipped(_folder):
    run = Run("fsdp")

    def step():
        for _ in range(2):
            run.forward().backward()
        for model in (run.model, run.reference):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        run.update()

    assert_fused(run, step, launches=2)


@check
def shards_are_uneven(_folder):
    layers = transformer()
    model = nn.Sequential(layers[0], nn.PReLU(), layers[2])  # whose one weight is on one rank
    run = Run("fsdp", model)
    assert_fused(run, run.step, launches=2)


@check
def weights_are_large(_folder):
    """Each then has collectives of its own: in whole rows, or flat if it is padded."""
    with seeded():
        model = nn.Sequential(
            nn.Embedding(VOCAB, 512),
            nn.Sequential(nn.Linear(512, 513), nn.Tanh(), nn.Linear(513, 512), nn.LayerNorm(512)),
            nn.Linear(512, 1024),
            nn.Linear(1024, VOCAB),
        )
    run = Run("fsdp", model).use_sgd()
    assert_fused(run, run.step, launches=2)


def wide_model():
    with seeded():
        middle = nn.Sequential(nn.Linear(512, 1024), nn.Tanh(), nn.Linear(1024, 512))
        return nn.Sequential(nn.Embedding(VOCAB, 512), middle, nn.Linear(512, VOCAB))


@check
def weights_are_sharded_along_their_last_axis(_folder):
    run = Run("fsdp", wide_model(), shard_placement_fn=lambda x: Shard(x.dim() - 1)).use_sgd()
    assert_fused(run, run.step)


@check
def activations_and_gathered_weights_are_offloaded(_folder):
    """Tensor parallelism saves DTensors."""
    for run in (Run("fsdp", wide_model()).use_sgd(), Run("tp")):

        def step(run=run):
            with torch.autograd.graph.save_on_cpu():
                loss = run.forward()
            loss.backward()
            run.update()

        assert_fused(run, step)


@check
def shards_are_offloaded(_folder):
    run = Run("fsdp", wide_model(), offload_policy=CPUOffloadPolicy()).use_sgd()
    assert {x.device.type for x in run.model.parameters()} == {"cpu"}
    assert_fused(run, run.step)
    for _ in range(2):
        run.forward().backward()
    run.update()
    run.step()
    run.finish()


@check
def batch_norms_are_synchronized(_folder):
    with seeded():
        middle = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(LENGTH), nn.Tanh())
        model = nn.Sequential(nn.Embedding(VOCAB, 8), middle, nn.Linear(8, VOCAB))
    run = Run("ddp")
    run.reference, model = model, nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    run.model = nn.parallel.DistributedDataParallel(model.to("tpu"))
    assert_fused(run.use_sgd(), run.step)
    assert_matches(run.model.module.state_dict(), run.reference.state_dict())


@check
def one_rank_reads_inside_a_step(_folder):
    run = Run("mesh" if dist.get_world_size() > 2 else "fsdp").warm_up()
    for place in ("forward", "backward"):
        loss = run.forward()
        if (dist.get_rank(), place) == (1, "forward"):
            run.read()
        loss.backward()
        if (dist.get_rank(), place) == (0, "backward"):
            run.read()
        run.update()
    assert_fused(run, run.step)


@check
def a_rank_waits_elsewhere_for_one_that_reads(folder):
    run = Run("fsdp").warm_up()
    loss = run.forward()
    if dist.get_rank() == 0:
        run.read()
        (folder / "read").touch()
    await_file(folder / "read")
    loss.backward()
    run.update()
    assert_fused(run, run.step)


@check
def a_bad_label_on_one_rank_stops_the_step_on_all(_folder):
    run = Run("fsdp").warm_up()
    before = [p.to_local().cpu() for p in run.model.parameters()]
    text = torch.zeros(BATCH // run.shares, LENGTH, dtype=torch.long)
    labels = torch.full_like(text, VOCAB * (dist.get_rank() == 1))
    logits = run.model(text.to("tpu"))
    F.cross_entropy(logits.flatten(0, 1), labels.to("tpu").flatten()).backward()
    del logits
    run.optimizer.step()
    run.optimizer.zero_grad()
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    for old, new in zip(before, run.model.parameters(), strict=True):
        assert torch.equal(old, new.to_local().cpu())
    run.step()
    run.finish()


@check
def an_evaluation_comes_between_steps(_folder):
    run = Run("fsdp").warm_up()
    text = torch.zeros(2, LENGTH, dtype=torch.long)
    with torch.no_grad():
        logits, expected = run.model(text.to("tpu")), run.reference(text)
    if dist.get_rank() == 0:
        assert_matches(logits, expected, rtol=1e-3, atol=1e-4)
    run.step()
    assert_matches(logits, expected, rtol=1e-3, atol=1e-4)
    assert_fused(run, run.step)


@check
def sizes_that_repeat_by_chance_compile_no_whole_step(_folder):
    model = parallel("fsdp")[0]
    optimizer = optimizer_of(model)

    def unfused(length):
        with counting() as counts:
            model(torch.zeros(1, length, dtype=torch.long).to("tpu")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return counts["unfused_collectives"]

    unfused(2)  # it follows whatever steps the thread has run
    assert all(unfused(length) for length in (3, 4, 2, 3, 3, 3, 4))
    assert [unfused(4) for _ in range(8)][-1] == 0


@check
def a_large_product_is_summed(_folder):
    """For a TPU it goes in blocks."""
    x, weights = of(0, 2, 2048, 4), everyone(4, 2048)
    with torch.tpu.distributed.spmd_safe():
        weight = weights[dist.get_rank()].to("tpu")
        dist.all_reduce(y := x.to("tpu") @ weight + x.to("tpu").square() @ weight)
    assert torch.equal(y.cpu(), (x + x.square()) @ sum(weights))


@check
def a_bad_index_beside_a_collective_leaves_a_cache_alone(_folder):
    device = torch.tpu.current_device()
    write = Replayed("write", lambda x: [x[0].index_copy_(0, x[1], x[2])], device, False)
    cache, row = torch.zeros(4, 2).to("tpu"), torch.ones(1, 2).to("tpu")
    with torch.tpu.distributed.spmd_safe():
        dist.all_reduce(row)
        write(cache, torch.tensor([4]).to("tpu"), row)
    with pytest.raises(IndexError):
        cache.cpu()
    assert not cache.cpu().any()
