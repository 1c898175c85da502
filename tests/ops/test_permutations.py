"""Indices that come from a sort. The rewrites to gathers run on the strict plugin."""

import pytest
import torch
from support import DEVICE, assert_like_cpu, count, program_text
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_tpu

EXACT = {"atol": 0, "rtol": 0}
WRITES = {
    "index_put": lambda x, at, rows: x.index_put((at,), rows),
    "accumulate": lambda x, at, rows: x.index_put((at,), rows, accumulate=True),
    "a number": lambda x, at, rows: x.index_put((at,), rows[0, 0], accumulate=True),
    "columns": lambda x, at, rows: x.T.index_add(1, at, rows.T, alpha=2),
    "index_copy": lambda x, at, rows: x.index_copy(0, at, rows),
    "index_reduce": lambda x, at, rows: x.index_reduce(0, at, rows, "amax", include_self=False),
}


def order_of(length, device):
    return torch.randint(4, (length,)).to(device).argsort(stable=True)


def written(write, places, each, device, divisor=None):
    at = order_of(places * each, device)
    at = at if each == 1 else at // (divisor or each)
    x, rows = (torch.randn(length, 5).to(device) for length in (places, len(at)))
    return write(x, at, rows)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("each", [1, 3])
@pytest.mark.parametrize("name", WRITES)
def test_writes_by_an_order(name, each):
    assert_like_cpu(lambda device: written(WRITES[name], 7, each, device))


def test_16_bit_rows_are_summed_in_float32():
    def sums(device):
        rows = torch.tensor([256.0, 1, 1, 1, 1, 0, 0, 0], dtype=torch.bfloat16, device=device)
        at = torch.zeros(8, device=device).argsort(stable=True) // 8
        return rows.new_zeros(1).index_put((at,), rows, accumulate=True)

    assert sums(DEVICE).item() == 260


def test_another_divisor_at_the_same_sizes():
    for divisor in (2, 4, 2, 3):
        assert_like_cpu(lambda to, by=divisor: written(WRITES["accumulate"], 6, 2, to, by), **EXACT)


def test_changing_lengths_share_programs():
    for places in range(33, 49):
        assert_like_cpu(lambda to, n=places: written(WRITES["accumulate"], n, 2, to), **EXACT)
    assert count("padded_launches") >= 12


@pytest.mark.parametrize(
    "index",
    [
        lambda x: x.argsort(),
        lambda x: x.argsort() // 2 + 5,
        lambda x: x.argsort() // -1 - 8,
        lambda x: x.topk(2).indices,
        lambda x: x.long().sort().values,
        lambda x: x.expand(2, 9).sort(1).indices[1, 5:],
        lambda x: x.argsort() // 2 + x.argsort(descending=True).flip(0) // 2,
    ],
)
def test_an_order_that_is_out_of_range(index):
    at = index(torch.arange(9.0).to(DEVICE))
    with pytest.raises(IndexError, match="out of range"):
        torch.zeros(8, device=DEVICE)[at].cpu()


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.router, self.expert = nn.Linear(width, 4), nn.Linear(width, width)

    def forward(self, x):
        weights, chosen = self.router(x).topk(2)
        order = chosen.flatten().argsort(stable=True)
        rows = self.expert(x[order // 2])
        rows = torch.empty_like(rows).index_copy_(0, order, rows)
        return (rows.view(len(x), 2, -1) * weights[..., None]).sum(1)


def training(layers, width):
    model = nn.ModuleList(Experts(width) for _ in range(layers)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tokens = torch.randn(8, width).to(DEVICE)

    def step():
        x = tokens
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        x.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def test_only_the_routers_gradient_is_a_scatter_on_a_tpu():
    assert program_text(training(2, 16)).count('"stablehlo.scatter"') == 2


@pytest.mark.usefixtures("no_libtpu")
def test_gradients_do_not_wait_for_the_checks_of_repeated_sorts():
    layers, weight_bytes = 8, 4 * 1024**2
    peak = torch_tpu.estimate(training(layers, 1024), chip="v6e").peak_bytes
    assert peak < (layers + 3) * weight_bytes
