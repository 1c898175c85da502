"""Trains DLRM (Naumov et al., 2019) on made-up clicks: `python examples/dlrm.py --rows 1000000`.

Its tables have sparse gradients, so a step costs the rows that it looks up, whatever their number.
"""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import torch_tpu  # noqa: F401

FEATURES, WIDTH, TABLES, BATCH = 13, 16, 8, 128


class DLRM(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(rows, WIDTH, mode="sum", sparse=True) for _ in range(TABLES)
        )
        for weight in self.tables.parameters():
            nn.init.normal_(weight, std=0.05)
        self.bottom = nn.Sequential(nn.Linear(FEATURES, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.pairs: Tensor
        self.register_buffer("pairs", torch.tril_indices(TABLES + 1, TABLES + 1, -1))
        inputs = WIDTH + self.pairs.size(1)
        self.top = nn.Sequential(nn.Linear(inputs, 64), nn.GELU(), nn.Linear(64, 1))

    def forward(self, numbers: Tensor, *bags: Tensor) -> Tensor:
        """`bags` has each table's ids, and then its offsets."""
        dense = self.bottom(numbers)
        pooled = [table(*bags[2 * i : 2 * i + 2]) for i, table in enumerate(self.tables)]
        vectors = torch.stack([dense, *pooled], 1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits: Tensor = self.top(torch.cat([dense, products], 1))
        return logits.squeeze(1)


def batch_of(rows: int) -> list[Tensor]:
    """Clicks, numbers and bags. A bag has up to 9 ids, and the small ids are the common ones."""
    numbers, bags = torch.randn(BATCH, FEATURES), []
    for _ in range(TABLES):
        lengths = torch.randint(10, (BATCH,))
        ids = (rows ** torch.rand(int(lengths.sum()))).long() - 1
        bags += [ids, lengths.cumsum(0) - lengths]
    return [(numbers[:, 0] + torch.randn(BATCH) > 0).float(), numbers, *bags]


def train(device: str, steps: int, rows: int = 100_000) -> Iterator[Tensor]:
    torch.manual_seed(0)
    model = DLRM(rows).to(device)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.02, initial_accumulator_value=1e-3)
    for _ in range(steps):
        clicks, *inputs = (x.to(device) for x in batch_of(rows))
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(*inputs), clicks)
        loss.backward()
        optimizer.step()
        yield loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="tpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rows", type=int, default=100_000)
    for step, loss in enumerate(train(**vars(parser.parse_args())), 1):
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
