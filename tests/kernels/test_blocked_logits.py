"""A linear layer and a cross-entropy over many words go a block of tokens at a time."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_like_cpu, count, program_text
from torch import nn

WORDS = 16400


def mean_loss(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def weighted_tokens(logits, labels):
    return (mean_loss(logits, labels, reduction="none") * (labels.flatten() % 3)).mean()


#: With how many products over the words each needs in a step.
LOSSES = {
    "mean": (mean_loss, 3),
    "widened and scaled": (lambda x, y: mean_loss(x.double().float(), y, reduction="sum") / 999, 3),
    "smoothed": (lambda x, y: mean_loss(x, y, label_smoothing=0.1), 3),
    "by token": (weighted_tokens, 3),
    "capped": (lambda x, y: mean_loss(3 * torch.tanh(x / 3), y), 3),
    "z-loss": (lambda x, y: mean_loss(x, y) + 0.01 * x.logsumexp(-1).square().mean(), 3),
    "with accuracy": (lambda x, y: mean_loss(x, y) + (x.argmax(-1) == y).float().mean(), 3),
    "not linear in the loss": (lambda x, y: mean_loss(x, y).sqrt(), 4),
    "shifted": (lambda x, y: mean_loss(x[:, :-1], y[:, 1:]), None),
    "gathered": (lambda x, y: -x.log_softmax(-1).gather(2, y[..., None].abs()).mean(), None),
}


def step_for(device, loss, shape, compiled=False):
    head = nn.Linear(8, WORDS).to(device)
    x = torch.randn(*shape, 8).to(device).requires_grad_()
    labels = torch.randint(WORDS, shape).where(torch.rand(shape) < 0.9, -100).to(device)

    def forward(x):
        return loss(head(x), labels)

    run = torch.compile(forward, backend="tpu") if compiled and device != "cpu" else forward

    def step():
        value = run(x)
        return value.detach(), torch.autograd.grad(value, [x, *head.parameters()])

    return step


@pytest.mark.parametrize("name", LOSSES)
def test_values(name):
    shape = (3, 347) if name in ("mean", "z-loss") else (2, 512)  # with a remainder, and without
    assert_like_cpu(lambda device: step_for(device, LOSSES[name][0], shape)(), atol=2e-6, rtol=1e-4)


def large_arrays(text):
    return set(re.findall(rf"<(?:8192x{WORDS}|2x4096x{WORDS}|{WORDS}x8192)x", text))


@pytest.mark.parametrize("name", [name for name, (_, products) in LOSSES.items() if products])
def test_the_logits_are_not_held(name):
    loss, products = LOSSES[name]
    text = program_text(step_for(DEVICE, loss, (2, 4096)))
    assert not large_arrays(text)
    assert text.count("stablehlo.dot_general") == products


def test_compiled():
    assert not large_arrays(program_text(step_for(DEVICE, mean_loss, (2, 4096), True)))
    assert_like_cpu(lambda device: step_for(device, mean_loss, (2, 512), True)())


def test_logits_that_are_kept_are_computed_once():
    kept = []
    step = step_for(DEVICE, lambda x, y: kept.append(x) or mean_loss(x, y), (2, 4096))
    text = program_text(step)
    assert large_arrays(text)
    assert "stablehlo.while" not in text


def test_sizes_that_change():
    for tokens in (520, 530, 570, 551):
        assert_like_cpu(lambda device, tokens=tokens: step_for(device, mean_loss, (2, tokens))())
    assert count("padded_launches") >= 2


def test_a_bad_label_is_still_reported():
    head, labels = nn.Linear(8, WORDS).to(DEVICE), torch.full((1024,), WORDS).to(DEVICE)
    with pytest.raises(IndexError):
        mean_loss(head(torch.ones(1024, 8, device=DEVICE)), labels).item()
