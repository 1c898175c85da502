"""Trains a GCN (Kipf and Welling, 2017) to find a made-up graph's communities.

The adjacency matrix is a sparse tensor: `python examples/gcn.py --layout csr`.
"""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import torch_tpu  # noqa: F401

NODES, EDGES, FEATURES, CLASSES = 2000, 10_000, 32, 4


class GCN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(FEATURES, 16), nn.Linear(16, CLASSES)

    def forward(self, adjacency: Tensor, features: Tensor) -> Tensor:
        hidden = torch.sparse.mm(adjacency, self.first(features)).relu()
        logits: Tensor = torch.sparse.mm(adjacency, self.second(hidden))
        return logits


def graph_on(device: str) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised adjacency matrix, noisy features, and each node's community."""
    labels = torch.arange(NODES) % CLASSES
    edges = torch.randint(NODES, (2, EDGES))
    inside = edges[1] - labels[edges[1]] + labels[edges[0]]
    edges[1] = torch.where(torch.rand(EDGES) < 0.8, inside, edges[1])
    edges = torch.cat([edges, edges.flip(0), torch.arange(NODES).expand(2, -1)], 1).to(device)
    ones = torch.ones(edges.size(1), device=device)
    links = torch.sparse_coo_tensor(edges, ones, (NODES, NODES), check_invariants=False).coalesce()
    scales = torch.sparse.sum(links, 1).to_dense().rsqrt()
    features = torch.randn(CLASSES, FEATURES)[labels] + 8 * torch.randn(NODES, FEATURES)
    return links * scales * scales[:, None], features.to(device), labels.to(device)


def train(device: str, steps: int, layout: str = "coo") -> Iterator[Tensor]:
    torch.manual_seed(0)
    adjacency, features, labels = graph_on(device)
    if layout == "csr":
        adjacency = adjacency.to_sparse_csr()
    model = GCN().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(adjacency, features), labels)
        loss.backward()
        optimizer.step()
        yield loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="tpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--layout", choices=["coo", "csr"], default="coo")
    for step, loss in enumerate(train(**vars(parser.parse_args())), 1):
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
