"""Optimizers whose own code reads values to the host in the middle of their step."""

import pytest
import torch
from support import DEVICE, assert_like_cpu, count
from torch import nn


def fit(device, make_optimizer, steps, dtype=torch.float32):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(9, 1))
    model, x = model.to(device, dtype), torch.randn(16, 2, 4).to(device, dtype)
    optimizer = make_optimizer(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - x[:, 0, :1].sin()).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        torch.tpu.reset_stats()
        optimizer.step(closure).item()
    counts = count("launches"), count("host_syncs")
    return [list(model.parameters()), optimizer.state_dict()["state"]], counts


@pytest.mark.parametrize(
    "options",
    [{}, {"foreach": True, "weight_decay": 0.1}, {"maximize": True, "eps": (1e-3, 0.5), "d": 3.0}],
    ids=str,
)
def test_adafactor_is_part_of_the_steps_program(options):
    def program(device):
        state, counts = fit(device, lambda weights: torch.optim.Adafactor(weights, **options), 4)
        assert counts == ((1, 1) if device == DEVICE else (0, 0))
        return state

    assert_like_cpu(program)


def test_the_reads_of_lbfgs_do_not_grow_with_its_history():
    def make(weights):
        return torch.optim.LBFGS(weights, lr=0.05, max_iter=4)

    assert_like_cpu(lambda device: fit(device, make, 2, torch.float64)[0][0])
    early, late = (fit(DEVICE, make, steps)[1][1] for steps in (2, 4))
    assert late == early
