"""Long sums. Equal terms are the worst case, since their roundings do not cancel."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_like_cpu, assert_matches, script_result

SUMS = {
    "whole": torch.sum,
    "mean": torch.mean,
    "by channel": lambda x: x.sum((0, 2, 3)),
    "leading axes": lambda x: x.sum((0, 1, 2)),
    "flattened": lambda x: x.flatten().sum(),
    "an axis at a time": lambda x: x.sum(0).sum(0).sum(0).sum(0),
    "short axes": lambda x: x.view([4] * 10).sum(),
    "norm": torch.linalg.vector_norm,
    "variance": lambda x: torch.stack([x, -x]).var(),
    "loss": lambda x: F.mse_loss(x, x * 3),
    "complex": lambda x: torch.complex(x, x * 3).sum(),
    "dot": lambda x: x.flatten() @ x.flatten(),
    "batched dot": lambda x: x.view(2, 1, -1) @ x.view(2, -1, 1),
    "batch norm": lambda x: F.batch_norm(torch.cat([x, -x]), None, None, training=True),
}


def assert_near_exact(function, x):
    """LLVM may join two stages that it unrolls, and a chain of 1,024 such terms is 1.4e-5 off."""
    exact = function(x.double())
    assert_matches(function(x.to(DEVICE)).cpu().to(exact.dtype), exact, rtol=2e-5, atol=0)


@pytest.mark.parametrize("name", SUMS)
def test_a_million_equal_terms(name):
    assert_near_exact(SUMS[name], torch.full([32] * 4, 0.1))


def test_ones_add_up_past_float32s_last_odd_number():
    ones = torch.ones([32] * 5).to(DEVICE)
    assert ones.sum().item() == 2**25
    assert (ones.flatten() @ ones.flatten()).item() == 2**25


@pytest.mark.parametrize("length", [40_000, 500_003])
def test_the_total_of_a_long_vector_is_as_exact_as_the_cpus(length):
    vectors = torch.randn(32, length)
    exact = vectors.double().sum(1)
    ours, theirs = (
        torch.stack([x.to(device).sum().cpu() for x in vectors]) for device in (DEVICE, "cpu")
    )
    assert (ours - exact).norm() <= (theirs - exact).norm()


@pytest.mark.parametrize("last", [1, -40_000, torch.inf, torch.nan])
def test_the_total_of_a_long_vector_has_its_last_term(last):
    x = torch.cat([torch.ones(40_000), torch.tensor([last])])
    assert_like_cpu(lambda device: x.to(device).sum(), rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "columns"), [(1, 2), (2, 1), (3, 3)])
def test_long_and_thin_products(rows, columns):
    """On the CPU plugin. A TPU's matrix unit has its own order, for which nothing stands in."""
    source = (
        f"a, b = torch.full(({rows}, 2**17), 0.1), torch.full((2**17, {columns}), 0.3)\n"
        "product = (a.to('tpu') @ b.to('tpu')).cpu()\n"
        "print((product / (a.double() @ b.double()) - 1).abs().max().item())"
    )
    assert script_result(source, TORCH_TPU_PLATFORM="cpu") < 5e-6


@pytest.mark.parametrize("shape", [(5, 0, 70), (1, 1, 1), (3, 70, 2, 33, 5), (2,) * 9], ids=str)
def test_each_stage_keeps_the_right_axes(shape):
    def program(device):
        x = torch.randint(-9, 9, shape).float().to(device)
        axes = range(len(shape))
        return [x.sum(tuple(some)) for some in (axes, axes[::2], axes[1:], axes[:-1], axes[::-2])]

    assert_like_cpu(program, rtol=0, atol=0)


def test_sums_within_a_loop():
    def program(device):
        def body(i, x):
            return i + 1, x / x.sum((0, 2), keepdim=True)

        def run(i, x):
            return torch.while_loop(lambda i, _: i < 3, body, (i, x))[1]

        run = run if device == "cpu" else torch.compile(run, fullgraph=True)
        return run(torch.tensor(0).to(device), torch.rand(40, 3, 40).to(device))

    assert_like_cpu(program)


def test_a_sum_of_repeated_elements_takes_no_memory_for_them():
    """Written out, they would be 4 TB."""
    n = 2**20
    x = torch.rand(n)
    assert_matches(x.to(DEVICE)[:, None].expand(n, n).sum(1), x * n)
