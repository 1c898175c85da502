"""Compiled training from its second step on, when a plain graph has no wrappers."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_matches, to_host
from torch.utils.checkpoint import checkpoint

from torch_tpu._compile import training


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def leaves(device):
    torch.manual_seed(0)
    return [torch.randn(4, 4).double().to(device).requires_grad_() for _ in range(2)]


def plain(x, w):
    return (x @ w).tanh()


def warm(function):
    compiled = torch.compile(function, backend="tpu", fullgraph=True)
    compiled(*leaves(DEVICE)).sum().backward()
    return compiled


def is_direct(output):
    return getattr(output.grad_fn, "_forward_cls", None) is training.CompiledFunction


def written(x, w):
    with torch.no_grad():
        w.mul_(2)
    return (x @ w).tanh()


def stops_gradients(x, w):
    y = plain(x, w)
    torch.set_grad_enabled(False)
    return y


GRAPHS = {
    "plain": (plain, True),
    "an output without a gradient": (lambda x, w: (plain(x, w), x.argmax(0)), True),
    "an output that is not used": (lambda x, w: (plain(x, w), w.exp()), True),
    "an input without a gradient": (lambda x, w: plain(x, w.detach()), False),
    "a view of an input": (lambda x, w: (plain(x, w), x[1:]), False),
    "the same output twice": (lambda x, w: (y := plain(x, w), y[0]), False),
    # Without that setting, as in torch 2.11, its gradient is traced as contiguous.
    "a transposed output": (
        lambda x, w: plain(x, w).t() * 2,
        not torch._functorch.config.guess_tangent_strides_as_outputs,
    ),
    "a write": (written, False),
    "a change of mode": (stops_gradients, False),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_later_steps_match_the_cpu(name):
    function, direct = GRAPHS[name]

    def train(function, device):
        inputs, seen = leaves(device), []
        for _ in range(3):
            with torch.enable_grad():
                results = function(*inputs)
                seen.append(torch.is_grad_enabled())
            first, *others = results if isinstance(results, tuple) else [results]
            # Its gradient arrives transposed.
            (first.t() * torch.arange(16.0).view(4, 4).to(device)).sum().backward()
            seen += [results, [x.requires_grad for x in others], [x._version for x in inputs]]
            seen = to_host([*seen, [x.grad if x.grad is None else x.grad.clone() for x in inputs]])
        return seen, is_direct(first)

    actual, was_direct = train(torch.compile(function, backend="tpu", fullgraph=True), DEVICE)
    assert_matches(actual, train(function, "cpu")[0])
    assert was_direct == direct


def test_a_second_derivative_is_refused():
    x, w = leaves(DEVICE)
    y = warm(plain)(x, w)
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    on_cpu = leaves("cpu")
    assert is_direct(y)
    assert_matches(gradient, torch.autograd.grad(plain(*on_cpu).sum(), on_cpu[0])[0])
    with pytest.raises(RuntimeError, match="double backward"):
        (gradient.sum() + x.sum()).backward()


def test_saved_tensors_are_checked_and_freed():
    compiled, (x, w) = warm(plain), leaves(DEVICE)
    y = compiled(x, w)
    y.sum().backward(retain_graph=True)
    once = x.grad.clone()
    y.sum().backward()
    assert_matches(x.grad, 2 * once.cpu())
    with pytest.raises(RuntimeError, match="a second time"):
        y.sum().backward()
    y = compiled(x, w).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    gc.disable()
    try:
        output = weakref.ref(compiled(x, w))
        assert output() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_it(reentrant):
    compiled, inputs, on_cpu = torch.compile(plain, backend="tpu"), leaves(DEVICE), leaves("cpu")
    for _ in range(3):
        # The first pass changes the path between a block's run and its recomputation.
        hidden = checkpoint(compiled, inputs[0] * 1, inputs[1], use_reentrant=reentrant)
        checkpoint(compiled, hidden, inputs[1], use_reentrant=reentrant).sum().backward()
        plain(plain(*on_cpu), on_cpu[1]).sum().backward()
    assert_matches([x.grad for x in inputs], [x.grad for x in on_cpu])


def test_an_optimizer_s_step_counts_are_computed_together():
    def train(wrap, device):
        torch.manual_seed(0)
        weights = [torch.randn(3).to(device).requires_grad_() for _ in range(20)]
        optimizer = torch.optim.AdamW(weights, 0.1)
        step = wrap(optimizer.step)
        for _ in range(4):
            optimizer.zero_grad()
            F.mse_loss(torch.cat(weights), torch.ones(60, device=device)).backward()
            step()
            for number, weight in enumerate(weights):
                optimizer.state[weight]["step"] += 10 * number
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step()
        powers = sum(event.name == "aten::pow" for event in profile.events())
        return to_host([weights, [optimizer.state[x]["step"] for x in weights]]), powers

    actual, powers = train(torch.compile, DEVICE)
    assert_matches(actual, train(lambda function: function, "cpu")[0])
    assert 0 < powers <= 4
