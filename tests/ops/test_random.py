"""Random numbers: their distributions, and what they depend on."""

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from support import DEVICE, assert_matches, count

N = 20_000


def empty(dtype=torch.float32):
    return torch.empty(N, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda x: x.uniform_(-1, 3), stats.uniform(-1, 4)),
        (lambda x: x.normal_(2, 3), stats.norm(2, 3)),
        (lambda x: x.exponential_(4), stats.expon(scale=0.25)),
        (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2)),
        (lambda x: x.log_normal_(0, 0.5), stats.lognorm(0.5)),
        (lambda x: torch.normal(x.fill_(2), x + 1), stats.norm(2, 3)),
        (lambda x: torch._standard_gamma(x.fill_(0.3)), stats.gamma(0.3)),
        (lambda x: torch._standard_gamma(x.fill_(5000)), stats.gamma(5000)),
        (lambda x: torch.distributions.Beta(x.fill_(0.5), x + 2).sample(), stats.beta(0.5, 2.5)),
        (lambda x: torch.randn_like(x + 0j).imag, stats.norm(0, 0.5**0.5)),
        (lambda x: torch.rand_like(x + 0j).imag, stats.uniform()),
        (lambda x: F.rrelu(x.fill_(-1), 0.1, 0.5, training=True), stats.uniform(-0.5, 0.4)),
    ],
)
def test_continuous_distributions(draw, distribution, dtype):
    assert stats.kstest(draw(empty(dtype)).cpu(), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_uniform_never_reaches_its_upper_end(dtype):
    x = empty(dtype).uniform_().cpu()
    assert 0 <= x.min() <= x.max() < 1
    assert x.float().mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("low", "high"), [(0, 10), (-5, 5), (0, 10**6), (2**40, 2**50)])
def test_integers(low, high):
    x = torch.randint(low, high, (N,), device=DEVICE).cpu()
    assert low <= x.min() <= x.max() < high
    assert stats.chisquare(((x - low) * 10 // (high - low)).bincount()).pvalue > 1e-3


def test_bernoulli_and_permutations():
    assert stats.binomtest(int(empty().bernoulli_(0.2).sum()), N, 0.2).pvalue > 1e-3
    order = torch.randperm(N, device=DEVICE).cpu()
    assert order.sort().values.tolist() == list(range(N))
    assert stats.pearsonr(order, range(N)).pvalue > 1e-3


def test_geometric():
    counts = empty(torch.long).geometric_(0.5).clamp(max=4).bincount().cpu()
    assert counts[0] == 0
    assert stats.chisquare(counts[1:], [N / 2, N / 4, N / 8, N / 8]).pvalue > 1e-3


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        *[(torch.poisson, stats.poisson(rate)) for rate in (0.4, 9.9, 10, 150, 1e6)],
        *[(torch.binomial, stats.binom(*given)) for given in ((7, 0.3), (40, 0.5), (10**5, 0.99))],
    ],
)
def test_counts(draw, distribution):
    x = draw(*(empty().fill_(parameter) for parameter in distribution.args)).cpu()
    edges = sorted({*distribution.ppf([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])})
    shares = torch.tensor([0, *distribution.cdf(edges), 1]).diff()
    counts = torch.bucketize(x, torch.tensor(edges).float()).bincount(minlength=len(shares))
    assert stats.chisquare(counts, shares * N).pvalue > 1e-3


def test_counts_that_are_certain():
    n, p = torch.tensor([[0.0, 5, 5, 500], [0.5, 0, 1, 1]]).to(DEVICE)
    assert torch.binomial(n, p).tolist() == [0, 0, 5, 500]
    assert not torch.poisson(n * 0).any()
    with pytest.raises(RuntimeError, match="Poisson rate"):
        torch.poisson(-n).cpu()


def test_multinomial():
    weights = torch.tensor([0.0, 1, 0, 3, 4, 0]).to(DEVICE)
    pairs = weights.expand(N, -1).multinomial(2).cpu()
    assert (pairs[:, 0] != pairs[:, 1]).all()
    for drawn in pairs[:, 0], weights.expand(N, -1).multinomial(1), weights.multinomial(N, True):
        counts = drawn.cpu().flatten().bincount(minlength=6)
        assert not counts[[0, 2, 5]].any()
        assert stats.chisquare(counts[[1, 3, 4]], [N / 8, 3 * N / 8, N / 2]).pvalue > 1e-3
    with pytest.raises(RuntimeError, match="element < 0"):
        (weights - 1).multinomial(1).cpu()


def test_elements_and_calls_are_independent():
    a, b = (torch.rand(100, 200, device=DEVICE).cpu() for _ in "ab")
    for x, y in (a, b), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1]):
        assert stats.pearsonr(x.flatten(), y.flatten()).pvalue > 1e-3


def test_dropout_scales_and_its_gradient_uses_the_same_mask():
    x = torch.ones(N, device=DEVICE, requires_grad=True)
    y = F.dropout(x, 0.75)
    y.sum().backward()
    assert set(y.tolist()) == {0, 4}
    assert stats.binomtest(int((y != 0).sum()), N, 0.25).pvalue > 1e-3
    assert_matches(x.grad, y)


@pytest.mark.parametrize("length", [8, 600, 2100])
def test_attention_dropout_and_its_gradients_use_the_same_mask(length):
    q, k = (torch.randn(1, 2, length, 4) for _ in "qk")
    v, weighting = torch.eye(length).repeat(1, 2, 1, 1), torch.randn(1, 2, length, length)
    on_device = [x.to(DEVICE).requires_grad_() for x in (q, k, v)]
    ours = F.scaled_dot_product_attention(*on_device, dropout_p=0.25, is_causal=True)
    kept = ours.detach().cpu() != 0
    visible = torch.ones(length, length).tril().bool()
    assert stats.binomtest(int(kept.sum()), 2 * int(visible.sum()), 0.75).pvalue > 1e-3

    on_host = [x.requires_grad_() for x in (q, k, v)]
    expected = ((q @ k.mT / 2).masked_fill(~visible, -torch.inf).softmax(-1) * kept / 0.75) @ v
    assert_matches(ours, expected)
    assert_matches(
        torch.autograd.grad(ours, on_device, weighting.to(DEVICE)),
        torch.autograd.grad(expected, on_host, weighting),
    )


def draws(read_each=False):
    results = []
    for draw in (torch.rand, torch.randn, torch.randperm):
        results.append(draw(9, device=DEVICE))
        if read_each:
            results[-1].cpu()
    return results


def test_draws_depend_on_the_seed_and_not_on_cuts_or_modes():
    torch.manual_seed(5)
    expected = draws()
    for mode in torch.tpu.EagerMode:
        torch.manual_seed(5)
        with torch.tpu.set_eager_mode(mode):
            assert_matches(draws(read_each=True), expected, rtol=0, atol=0)
    torch.manual_seed(6)
    assert not torch.equal(draws()[0], expected[0])


def test_state_is_saved_and_restored_without_the_device():
    draws()
    state = torch.tpu.get_rng_state()
    expected = draws()
    torch.tpu.set_rng_state(state)
    again = draws()
    assert (count("launches"), count("host_syncs")) == (0, 0)
    assert_matches(again, expected, rtol=0, atol=0)


def test_a_stored_state_goes_on_to_the_same_draws():
    """The state is the seed and the offset, as two little-endian 64-bit words."""
    state = torch.tensor([1234, 8]).view(torch.uint8)
    generator = torch.Generator(DEVICE).set_state(state)
    assert torch.randint(1000, (4,), device=DEVICE, generator=generator).tolist() == [
        947,
        616,
        493,
        287,
    ]
    assert generator.get_state().view(torch.int64).tolist() == [1234, 12]


def test_new_draws_compile_nothing():
    values = {tuple(torch.rand(11, device=DEVICE).tolist()) for _ in range(5)}
    assert (len(values), count("compiles")) == (5, 1)


# Once a library has been destroyed, torch 2.11 cannot import Inductor.
LIBRARY = torch.library.Library("test_random", "DEF")
LIBRARY.define("counts(Tensor rates, Generator? generator=None) -> Tensor")
LIBRARY.impl("counts", torch.poisson, "CPU")


def test_an_op_on_the_cpu_follows_the_device_seed(fallback_allowed):
    def draw(seed):
        torch.tpu.manual_seed(seed)
        return torch.ops.test_random.counts(torch.full([20], 9.0, device=DEVICE)).tolist()

    assert draw(1) == draw(1) != draw(2)
