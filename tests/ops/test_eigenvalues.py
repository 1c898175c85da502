"""General eigenproblems that random samples do not reach."""

import pytest
import torch
from support import DEVICE, assert_matches, to_host

EYE = torch.eye(6)
GRADES = 1e3 ** torch.arange(6)
MATRICES = {
    "zero": lambda x: 0 * x,
    "cycle": lambda x: EYE.roll(1, 0),
    "exchange": lambda x: EYE.flip(0),
    "rank one": torch.ones_like,
    "jordan": lambda x: EYE + EYE.roll(1, 0).tril(),
    "rotations": lambda x: torch.block_diag(*[torch.tensor([[0.0, 1], [-1, 0]])] * 3),
    "huge": lambda x: 1e30 * x,
    "tiny": lambda x: 1e-30 * x,
    "graded": lambda x: x * GRADES[:, None] / GRADES,
    "skew": lambda x: x - x.T,
    "symmetric": lambda x: x + x.T,
}


def check(a):
    values, vectors = to_host(torch.linalg.eig(a.to(DEVICE)))
    exact = torch.linalg.eigvals(a.cdouble())
    distances = (values[..., None] - exact[..., None, :]).abs()
    assert max(distances.amin(dim).max() for dim in (-1, -2)) <= 1e-5 * exact.abs().max()
    residual = a.cdouble() @ vectors.cdouble() - vectors.cdouble() * values[..., None, :]
    assert residual.abs().max() <= 1e-5 * a.abs().max()
    assert_matches(vectors.norm(dim=-2), torch.ones(values.shape))
    return values, vectors


def test_hard_matrices():
    for make in MATRICES.values():
        check(make(torch.randn(6, 6)))


def test_real_eigenvalues_and_conjugate_pairs_are_exactly_so():
    a = torch.randn(3, 20, 20)
    values, vectors = check(a)
    assert_matches(values.isreal().sum(-1), torch.linalg.eigvals(a).isreal().sum(-1))
    assert vectors.mT[values.isreal()].isreal().all()
    assert torch.equal(values[values.imag > 0].conj(), values[values.imag < 0])
    assert torch.equal(vectors.mT[values.imag > 0].conj(), vectors.mT[values.imag < 0])


def test_a_matrix_that_is_not_finite_is_an_error():
    with pytest.raises(RuntimeError, match="infs or NaNs"):
        torch.linalg.eigvals(torch.full((3, 3), torch.inf, device=DEVICE)).cpu()
