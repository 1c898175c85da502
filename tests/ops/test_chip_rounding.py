"""With the strict plugin rounding as a chip may, exact ops stay exact and models still train."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_matches, on_strict, program_text

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def with_rounding(call):
    on_strict(f"from test_chip_rounding import *\n{call}", STRICT_PLUGIN_ROUNDING=1)


def assert_exact(function, *arguments):
    """The signs of zeros count too."""
    torch.set_flush_denormal(True)  # as XLA does
    expected = function(*arguments)
    found = function(*(x.to(DEVICE) for x in arguments)).cpu()
    assert_matches(found, expected, rtol=0, atol=0)
    assert torch.equal(*(x.signbit() & ~x.isnan() for x in (found, expected)))


def operands(dtype):
    """Whole multiples and their neighbours, sizes far apart, and special values."""
    torch.manual_seed(0)
    divisors = torch.cat([torch.arange(1.0, 201), torch.rand(200) + 0.01]).to(dtype)
    multiples = divisors * torch.randint(-300, 300, (8, 400)).to(dtype)
    near = [multiples.nextafter(multiples * side) for side in (0, 1, 2)]
    reach = 6 if dtype is torch.float16 else 50
    spread = torch.randn(2, 20_000) * torch.randint(-reach, reach, (2, 20_000)).float().exp2()
    special = torch.tensor([0, -0.0, 1, -3, torch.inf, -torch.inf, torch.nan])
    pairs = [(x.flatten(), divisors.repeat(8)) for x in near]
    pairs += [spread, torch.cartesian_prod(special, special).T]
    return [torch.cat([pair[i].to(dtype) for pair in pairs]) for i in (0, 1)]


def check_division():
    a, b = operands(torch.float32)
    assert not torch.equal((a[:3200].to(DEVICE) / b[:3200].to(DEVICE)).cpu(), a[:3200] / b[:3200])
    for dtype in DTYPES:
        for function in (torch.fmod, torch.remainder):
            assert_exact(function, *operands(dtype))
        assert_exact(lambda x, y: x.div(y, rounding_mode="trunc"), *operands(dtype))
    assert_exact(torch.floor_divide, a, b)
    for function in (lambda x: x // 41, lambda x: x % 0.1, lambda x: 1000 // x):
        assert_exact(function, a)
    for decimals in (1, 3, -2):
        assert_exact(lambda x, n=decimals: x.round(decimals=n), a)


def check_bins_and_powers():
    whole = torch.arange(-126.0, 128)
    assert_exact(torch.exp2, whole)
    assert_exact(lambda x: 2**x, whole)
    assert_exact(torch.log2, whole.exp2())
    assert_exact(torch.ldexp, torch.rand(254) + 1, whole.int())
    assert_exact(lambda x: x.histc(41, 0, 123), torch.arange(124.0))
    assert_exact(lambda x: torch.histogram(x, 41, range=(0, 123)).hist, torch.arange(124.0))
    assert_exact(lambda x: torch.linspace(0, 123, 42, device=x.device), whole)
    for scale in (0.1, 0.3, 0.7, 3.0):
        halves = (whole + 0.5) * scale
        assert_exact(
            lambda x, s=scale: torch.fake_quantize_per_tensor_affine(x, s, 0, -128, 127), halves
        )
    for size in range(3, 9):
        assert_exact(
            lambda x, shifts, n=size: F.fractional_max_pool2d(x, 2, n, _random_samples=shifts),
            torch.randn(1, 1, 23, 44),
            torch.zeros(1, 1, 2),
        )


def check_movements():
    """At one pass, nothing that only moves values may go through a product."""
    torch.set_float32_matmul_precision("medium")
    x, rows = torch.randn(2, 3, 6, 6), torch.tensor([4, 0, 2])
    for function in (
        lambda x, rows: F.embedding(rows, x[0, 0]),
        lambda x, rows: x[0, 0].index_add(0, rows, x[1, 1, :3]),
        lambda x, _: F.interpolate(x, (9, 13)),
        lambda x, _: F.unfold(x, 3),
        lambda x, _: F.max_pool2d(x, 2),
        lambda x, _: F.pad(x, [2] * 4, "reflect"),
        lambda x, _: x.sort().values.tril(),
    ):
        assert_exact(function, x, rows)


@pytest.mark.parametrize("check", ["division", "bins_and_powers", "movements"])
def test_exact_ops_stay_exact(check):
    with_rounding(f"check_{check}()")


@pytest.mark.parametrize(
    "name", ["mlp", *(pytest.param(name, marks=pytest.mark.full) for name in ("gpt", "resnet"))]
)
def test_models_train_to_the_cpus_loss(name):
    with_rounding(
        f"""
from training import train
expected = train({name!r}, "adamw", "cpu", 8)
assert expected[-2] < 0.98 * expected[0]
for precision in ("highest", "medium"):
    torch.set_float32_matmul_precision(precision)
    found = train({name!r}, "adamw", "tpu", 8)
    print(precision, max(abs(a / b - 1) for a, b in zip(found, expected)))
    assert found != expected
    assert_matches(found, expected, rtol=0.02, atol=0)
"""
    )


def test_float64_keeps_to_a_tpus_range():
    on_strict(
        """
        x = torch.tensor([torch.inf, 1, -2], dtype=torch.float64).to("tpu")
        assert x.nan_to_num().tolist() == [torch.finfo().max, 1, -2]
        assert_matches(x[1:].log_softmax(0), x[1:].cpu().log_softmax(0))
        tiny = torch.full((64,), 1e-6, dtype=torch.float64).to("tpu")
        for draws in (torch._standard_gamma(tiny), torch._sample_dirichlet(tiny)):
            assert draws.min().item() == torch.finfo().tiny
        """,
    )


def test_no_bitcast_changes_width():
    """XLA's CUDA compiler aborts on one."""
    x = torch.arange(8, dtype=torch.int32).to(DEVICE)
    text = program_text(
        lambda: (x.view(torch.int64) + 2**40).view(torch.uint8).view(torch.half) * 2
    )
    casts = [line for line in text.splitlines() if "bitcast_convert" in line]
    assert casts
    for line in casts:
        operand, result = (part.partition(">")[0] for part in line.split("tensor<")[1:])
        assert operand.split("x")[:-1] == result.split("x")[:-1]
