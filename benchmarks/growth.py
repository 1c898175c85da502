"""Whether the host's time for each op grows with the depth of a model.

The layers are so narrow that the device keeps up, and a step takes what the host does.
"""

import os
from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch
from torch import nn

import torch_tpu
from benchmarks import environment

DEPTHS = (10, 100)
LAYERS_A_ROUND = 2000
ROUNDS = 15


def _trainer(depth: int) -> Callable[[], float]:
    """A function that trains for a round, and gives the seconds for each layer of a step."""
    layers = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(depth))
    model, x = nn.Sequential(*layers).to("tpu"), torch.randn(4, 8).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())

    def train() -> float:
        begin = perf_counter()
        for _ in range(LAYERS_A_ROUND // depth):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch_tpu.tpu.synchronize()
        return (perf_counter() - begin) / LAYERS_A_ROUND

    train()
    torch_tpu.tpu.wait_for_compiles()
    return train


def main() -> None:
    os.environ.update(environment.VARIABLES)
    trainers = [_trainer(depth) for depth in DEPTHS]
    rounds = [[train() for train in trainers] for _ in range(ROUNDS)]
    shallow, deep = map(median, zip(*rounds, strict=True))
    for depth, seconds in zip(DEPTHS, (shallow, deep), strict=True):
        print(f"{depth} layers: {seconds * 1e6:.0f} us for each layer of a step")
    print(f"ratio: {deep / shallow:.2f}")


if __name__ == "__main__":
    main()
