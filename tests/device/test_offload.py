"""save_on_cpu, which keeps activations in the host's memory and the step in one program."""

import pytest
import torch
from support import DEVICE, assert_like_cpu, assert_matches, count, on_strict, program_text
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import torch_tpu

ROWS, WIDTH = 256, 128
BYTES = 4 * ROWS * WIDTH


def layers(device, depth=3):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(depth))
    ).to(device)


def training(model, reads=False):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        with save_on_cpu():
            loss = model(x).square().mean()
        if reads:
            loss.item()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@pytest.mark.parametrize("reads", [False, True])
def test_training_matches_the_cpu_as_sizes_change(reads):
    def program(device):
        step = training(model := layers(device), reads)
        losses = [step(torch.randn(ROWS + n, WIDTH).to(device)) for n in (0, 0, 1, 2, 3, 4)]
        return losses, list(model.parameters())

    assert_like_cpu(program)


def test_a_step_is_one_launch_with_no_read():
    step, x = training(layers(DEVICE)), torch.randn(ROWS, WIDTH).to(DEVICE)
    for _ in range(3):
        step(x).item()
    torch.tpu.reset_stats()
    for _ in range(3):
        step(x).item()
    assert [count(name) for name in ("launches", "host_syncs", "compiles")] == [3, 3, 0]


VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[1::2, 3:],
    "expanded": lambda x: x[0].expand(ROWS, -1),
    "small": lambda x: x[:2, :2],
    "empty": lambda x: x[:0],
    "narrow": lambda x: x.bfloat16(),
    "wide": lambda x: x.double(),
    "conjugate": lambda x: torch.complex(x, x).conj(),
    "negative": lambda x: x._neg_view(),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_what_is_saved_keeps_its_value_and_strides(view):
    def program(device):
        base = torch.randn(2 * ROWS, WIDTH).to(device)
        factor = view(base)
        x = torch.ones_like(factor, requires_grad=True)
        with save_on_cpu(pin_memory=True):
            y = x * factor
        base.zero_()
        return y.grad_fn._saved_other, y.grad_fn._saved_other

    assert_like_cpu(program)
    x = view(torch.randn(2 * ROWS, WIDTH).to(DEVICE).requires_grad_())
    with save_on_cpu():
        assert x.sin().grad_fn._saved_self.stride() == x.cpu().stride() or not x.numel()


def test_a_weight_that_is_written_after_it_was_saved_gives_its_old_value():
    old = torch.randn(ROWS, WIDTH)
    weight, x = nn.Parameter(old.to(DEVICE)), torch.ones_like(old).to(DEVICE).requires_grad_()
    with save_on_cpu():
        first = (x * weight).sum()
        weight.detach().mul_(2)
        second = (x * weight).sum()
    assert_matches(torch.autograd.grad([first, second], x)[0], 3 * old)


def test_checkpoints_and_second_derivatives():
    def program(device):
        x = y = torch.randn(ROWS, WIDTH).to(device).requires_grad_()
        with save_on_cpu():
            for layer in layers(device):
                y = checkpoint(layer, y, use_reentrant=False)
            (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)

    assert_like_cpu(program)


def test_a_traced_gradient_follows_a_new_input():
    def gradient(x):
        with save_on_cpu():
            y = x.sin().sum()
        return torch.autograd.grad(y, x)[0]

    first, second = torch.randn(2, ROWS, WIDTH)
    traced = make_fx(gradient)(first.to(DEVICE).requires_grad_())
    assert_matches(traced(second.to(DEVICE)), second.cos())


def test_what_is_saved_is_not_counted_as_the_devices():
    model, x = layers(DEVICE), torch.randn(ROWS, WIDTH).to(DEVICE)
    before = torch.tpu.memory_allocated()
    with save_on_cpu():
        loss = model(x).sum()
    assert torch.tpu.memory_allocated() - before < BYTES
    assert loss.requires_grad


def test_each_activation_goes_to_the_host_once_and_no_weight_does():
    model, x = layers(DEVICE), torch.randn(ROWS, WIDTH).to(DEVICE)
    model[1].requires_grad_(False)
    step = training(model)
    assert program_text(lambda: step(x)).count('placement = "pinned_host"') == 4


def test_the_estimated_peak_does_not_grow_with_depth():
    x, weight = (torch.empty(1 << 14, 1 << 14, device=DEVICE) for _ in range(2))

    def step(depth):
        y = given = x.detach().requires_grad_()
        with save_on_cpu():
            for _ in range(depth):
                y = (y @ weight).tanh()
        return torch.autograd.grad(y.sum(), given)

    shallow, deep = (torch_tpu.estimate(lambda n=n: step(n), "v6e", libtpu=False) for n in (4, 12))
    assert deep.peak_bytes - shallow.peak_bytes < x.nbytes


def test_a_read_before_the_backward_pass_leaves_it_on_the_host():
    on_strict("""
        x = torch.randn(1024, 1024).to("tpu").requires_grad_()
        with torch.autograd.graph.save_on_cpu():
            loss = sum((x * n).square().sum() for n in range(16))
        loss.item()
        assert torch.tpu.memory_reserved() < 8 * x.nbytes
        loss.backward()
        assert_matches(x.grad, x.cpu() * sum(2 * n * n for n in range(16)))
    """)
