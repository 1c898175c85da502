"""FSDP2 on a mesh of two by two, whose other axis splits the context, the experts or the layers."""

import contextlib
import copy
import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import assert_matches
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import _context_parallel as context

from ranks.collectives import in_threads
from ranks.fusing import counting
from ranks.parallelism import BATCH, VOCAB, WIDTH, optimizer_of, seeded, shard, transformer

LENGTH, STEPS, EXPERTS = 8, 8, 4


def two_by_two(other):
    return init_device_mesh("tpu", (2, 2), mesh_dim_names=("data", other))


def batch(number, length=LENGTH):
    text = torch.randint(VOCAB, (BATCH, length), generator=torch.Generator().manual_seed(number))
    return text, text.roll(1, 1)


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def assert_losses_of_one_process(losses, model, shares, length=LENGTH):
    """The ranks' losses add up to `shares` times those."""
    total, optimizer, expected = torch.stack(losses), optimizer_of(model), []
    dist.all_reduce(total)
    for number in range(len(losses)):
        text, labels = batch(number, length)
        loss = loss_of(model(text), labels)
        loss.backward()
        update(optimizer)
        expected.append(loss.detach())
    assert_matches(total / shares, torch.stack(expected), rtol=1e-4, atol=0)


def hybrid(_folder):
    model = shard(transformer().to("tpu"), two_by_two("shard"))
    optimizer, losses = optimizer_of(model), []
    for number in range(STEPS):
        with counting() as counts:
            text, labels = (x.chunk(4)[dist.get_rank()].to("tpu") for x in batch(number))
            loss = loss_of(model(text), labels)
            loss.backward()
            update(optimizer)
        losses.append(loss.detach())
    assert counts["unfused_collectives"] == 0
    assert_losses_of_one_process(losses, transformer(), 4)


class Attention(nn.Module):
    def forward(self, *heads, **options):
        return F.scaled_dot_product_attention(*heads, **options)


@contextlib.contextmanager
def split_by_a_plan(mesh, buffers):
    """TorchTitan's way. `context_parallel` replaces a function, which threads would share."""
    balancer = context._HeadTailLoadBalancer(LENGTH, mesh.size(), buffers[0].device)
    buffers[:] = context._context_parallel_shard(mesh, buffers, [1, 1], balancer)
    yield


def context_parallel(_folder):
    mesh, model = two_by_two("context"), transformer().to("tpu")
    split = functools.partial(context.context_parallel, buffer_seq_dims=[1, 1])
    if in_threads():
        split = split_by_a_plan
        plan = context._ContextParallel(2, context._ContextParallel.AttentionType.SDPA)
        model[1].attend = plan._apply(Attention(), mesh["context"])
        context._enable_context_parallel_dispatcher()
    optimizer, losses = optimizer_of(shard(model, mesh._flatten())), []
    for number in range(STEPS):
        buffers = [x.chunk(2)[mesh["data"].get_local_rank()].to("tpu") for x in batch(number)]
        with counting() as counts:
            with split(mesh["context"], buffers=buffers):
                loss = loss_of(model(buffers[0]), buffers[1])
                loss.backward()
            update(optimizer)
        losses.append(loss.detach())
    assert counts["unfused_collectives"] == 0
    assert_losses_of_one_process(losses, transformer(), 4)


def split_attention(_folder):
    """On four ranks, with grouped queries, and in each order of the tokens."""
    mesh, generator = init_device_mesh("tpu", (4,)), torch.Generator().manual_seed(0)
    wholes = [torch.randn(2, heads, 16, 4, generator=generator) for heads in (4, 2, 2, 4)]
    mirrored = torch.arange(16).view(8, 2)[[0, 7, 1, 6, 2, 5, 3, 4]].flatten()
    context._enable_context_parallel_dispatcher()
    for causal, balanced in [(True, True), (True, False), (False, False)]:
        dist.barrier()
        context._cp_options.enable_load_balance = balanced
        own = (mirrored if balanced else torch.arange(16)).chunk(4)[dist.get_rank()]
        parts = [DTensor.from_local(x[:, :, own].to("tpu"), mesh, [Shard(2)]) for x in wholes]
        results = []
        for *inputs, gradient in (wholes, parts):
            inputs = [x.detach().requires_grad_() for x in inputs]
            output = Attention()(*inputs, is_causal=causal, scale=3, enable_gqa=True)
            results.append([output, *torch.autograd.grad(output, inputs, gradient)])
        for expected, found in zip(*results, strict=True):
            assert_matches(found.to_local(), expected[:, :, own], rtol=1e-4, atol=1e-4)
    dist.barrier()
    context._cp_options.enable_load_balance = True


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 2 * WIDTH) / 4)
        self.down = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / 4)

    def forward(self, x, choices):
        order = choices.argsort(stable=True)
        ends = (choices[:, None] <= torch.arange(len(self.up), device=x.device)).sum(0).int()
        y = F.grouped_mm(F.grouped_mm(x[order], self.up, offs=ends).tanh(), self.down, offs=ends)
        return torch.empty_like(y).index_copy(0, order, y)


class Mixture(nn.Module):
    """Each token goes to one expert, which may be on another rank of `group`."""

    def __init__(self):
        super().__init__()
        self.router, self.experts, self.group = nn.Linear(WIDTH, EXPERTS), Experts(), None

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(1).max(1)
        y = self.exchange(tokens, choices) if self.group else self.experts(tokens, choices)
        return x + (weights[:, None] * y).view_as(x)

    def exchange(self, tokens, choices):
        order = choices.argsort(stable=True)
        sent = (choices[:, None] == torch.arange(EXPERTS, device="tpu")).sum(0)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        sent, received = (x.view(2, -1) for x in torch.stack([sent, received]).cpu())
        own = torch.arange(EXPERTS // 2).repeat(2).repeat_interleave(received.flatten())
        sent, received = sent.sum(1).tolist(), received.sum(1).tolist()
        x = all_to_all_single_autograd(tokens[order], received, sent, self.group)
        y = all_to_all_single_autograd(self.experts(x, own.to("tpu")), sent, received, self.group)
        return torch.empty_like(y).index_copy(0, order, y)


def expert_parallel(_folder):
    mesh = two_by_two("expert")
    with seeded():
        reference = nn.Sequential(nn.Embedding(VOCAB, WIDTH), Mixture(), nn.Linear(WIDTH, VOCAB))
    model = copy.deepcopy(reference).to("tpu")
    experts, model[1].group = model[1].experts, mesh["expert"].get_group()
    for name, whole in list(experts.named_parameters()):
        part = whole.detach().chunk(2)[mesh["expert"].get_local_rank()]
        setattr(experts, name, nn.Parameter(part.clone()))
    fully_shard(experts, mesh=mesh["data"]).set_gradient_divide_factor(4)
    fully_shard(model, mesh=mesh._flatten())
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False), []

    def steps(numbers):
        for number in numbers:
            text, labels = (x.chunk(4)[dist.get_rank()].to("tpu") for x in batch(number))
            loss = loss_of(model(text), labels)
            loss.backward()
            update(optimizer)
            losses.append(loss.detach())

    steps(range(14))
    with counting() as counts:
        steps(range(14, 30))
    assert_losses_of_one_process(losses, reference, 4)
    most = torch.tensor(counts["programs"]).to("tpu")  # threads know only their mean
    dist.all_reduce(most, dist.ReduceOp.MAX)
    assert most.item() <= 2, f"a rank has built {most.item()} programs"


def pipeline_parallel(_folder):
    mesh, layers = two_by_two("pipeline"), transformer().to("tpu")
    length = 128  # at which the activations go between the devices
    place = mesh["pipeline"].get_local_rank()
    model = fully_shard([layers[:1], layers[1:]][place], mesh=mesh["data"])
    stage = PipelineStage(model, place, 2, torch.device("tpu"), group=mesh["pipeline"].get_group())
    schedule, optimizer, losses = Schedule1F1B(stage, 2, loss_of), optimizer_of(model), []
    for number in range(STEPS):
        text, labels = (
            x.chunk(2)[mesh["data"].get_local_rank()].to("tpu") for x in batch(number, length)
        )
        parts = []
        schedule.step(text) if place == 0 else schedule.step(target=labels, losses=parts)
        update(optimizer)
        losses.append(sum(parts, torch.zeros((), device="tpu")).detach())
    assert_losses_of_one_process(losses, transformer(), 4, length)


CHECKS = {
    "hybrid": hybrid,
    "context": context_parallel,
    "split-attention": split_attention,
    "expert": expert_parallel,
    "pipeline": pipeline_parallel,
}
