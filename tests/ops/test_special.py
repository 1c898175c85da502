"""Special functions over their whole range, beyond the few values of PyTorch's samples."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special, stats
from support import DEVICE, assert_like_cpu, assert_matches

SIZES = torch.logspace(-12, 2.5, 200, dtype=torch.float64)


def test_against_the_cpu():
    names = "erfcx log_ndtr i0e i1e i0 i1 scaled_modified_bessel_k0 modified_bessel_k1 entr"

    def program(device):
        x = torch.cat([SIZES, -SIZES[:180], torch.tensor([0, torch.nan])]).to(device)
        p = torch.cat([SIZES[:160] ** 20, 1 - SIZES[:160], torch.tensor([0, 1, 2])]).to(device)
        return [getattr(torch.special, name)(x) for name in names.split()], torch.special.ndtri(p)

    assert_like_cpu(program, rtol=1e-10, atol=0)


def test_functions_that_level_off_reach_their_limits():
    """Whatever is missing from a limit, an activation multiplies by its input."""
    sizes = torch.logspace(1.5, 37, 64)
    functions = [F.gelu, F.silu, F.mish, F.softplus, F.elu, F.hardswish]
    functions += [lambda x: x * torch.special.ndtr(x), lambda x: x * (1 - x.erf())]
    functions += [lambda x: x * (1 + x.tanh()), lambda x: x * (1 - x.sigmoid())]

    def program(device):
        x = torch.cat([sizes, -sizes]).to(device)
        return [function(x) for function in functions]

    assert_like_cpu(program, rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("bessel_j0", special.j0),
        ("bessel_j1", special.j1),
        ("bessel_y0", special.y0),
        ("bessel_y1", special.y1),
        ("airy_ai", lambda x: special.airy(x)[0]),
    ],
)
def test_oscillating_functions(name, exact):
    x = torch.cat([SIZES, -SIZES[:190], torch.linspace(-12, 12, 301, dtype=torch.float64)])
    ours = getattr(torch.special, name)(x.to(DEVICE))
    assert_matches(ours, torch.from_numpy(exact(x.numpy())), rtol=1e-11, atol=1e-13)


def test_incomplete_gamma():
    a = torch.logspace(-8, 7, 61, dtype=torch.float64)[:, None]
    x = torch.cat(
        [a * torch.logspace(-3, 1, 21), (a + a.sqrt() * torch.arange(-4, 5)).abs(), a + 0.9], 1
    )
    for ours, exact in (torch.igamma, special.gammainc), (torch.igammac, special.gammaincc):
        expected = torch.from_numpy(exact(a.numpy(), x.numpy()))
        assert_matches(ours(a.to(DEVICE), x.to(DEVICE)), expected, rtol=1e-7, atol=1e-11)


def slope_of_quantile(family, shape, *others):
    """A draw at each of a few quantiles, and its derivative by `shape`."""
    levels = np.array([0.01, 0.2, 0.5, 0.8, 0.99])[:, None]
    at = [family(shape * (1 + step), *others).ppf(levels) for step in (0, -1e-5, 1e-5)]
    return torch.from_numpy(at[0]), torch.from_numpy((at[2] - at[1]) / (2e-5 * shape))


def test_implicit_gradient_of_gamma_draws():
    shapes = np.array([0.1, 0.9, 3, 40, 3000, 1e5])
    x, slope = slope_of_quantile(stats.gamma, shapes)
    ours = torch._standard_gamma_grad(
        torch.from_numpy(shapes).expand_as(x).to(DEVICE), x.to(DEVICE)
    )
    assert_matches(ours, slope, rtol=1e-6, atol=0)


def test_implicit_gradient_of_beta_draws():
    a, b = np.array([0.3, 2, 2, 50, 400]), np.array([0.7, 0.6, 30, 60, 9])
    x, slope = slope_of_quantile(stats.beta, a, b)
    own, total = (torch.from_numpy(each).expand_as(x).to(DEVICE) for each in (a, a + b))
    assert_matches(
        torch._dirichlet_grad(x.to(DEVICE), own, total), slope / (1 - x), rtol=1e-6, atol=0
    )
