"""Sparse tensors, and the loops whose trips depend on values."""

import torch


def sparse_entries(device: str) -> torch.Tensor:
    indices, values = torch.randint(40, (2, 5000)).to(device), torch.rand(5000).to(device)
    matrix = torch.sparse_coo_tensor(indices, values, (40, 40), check_invariants=False)
    product = matrix @ torch.rand(40, 4096).to(device)
    return torch.cat([product[:, 0], matrix.coalesce().values()])


def eigenvalues(device: str) -> torch.Tensor:
    values, vectors = torch.linalg.eig(torch.randn(6, 6).to(device))
    return torch.cat([values.abs().sort().values, vectors.abs().sum(1)])


def suppression(device: str) -> torch.Tensor:
    """Each box overlaps only the next, so every other one is kept."""
    left = torch.arange(300.0, device=device)[:, None]
    if device == "cpu":
        return 1 - left.flatten() % 2
    boxes = torch.cat([left, 0 * left, left + 1.9, 0 * left + 1], 1)
    kept: torch.Tensor = torch.ops.torch_tpu.unsuppressed(boxes, 0.2)
    return kept.float()
