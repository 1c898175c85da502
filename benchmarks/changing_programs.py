"""Loops whose programs change from step to step, and long ones, beside PyTorch's CPU.

Run it with TORCH_TPU_CACHE_DIR set to nothing, so that every program is compiled.
"""

import random
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import rnn

from torch_tpu import _C, tpu

Step = Callable[[int], float]


def _training(model: nn.Module, loss_of: Callable[[random.Random], Tensor]) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step(number: int) -> float:
        optimizer.zero_grad()
        loss = loss_of(random.Random(number))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def episodes(device: str) -> Step:
    """REINFORCE, over episodes of any length."""
    policy = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 3)).to(device)

    def loss(chance: random.Random) -> Tensor:
        chosen = []
        for _ in range(chance.randint(5, 70)):
            odds = policy(torch.randn(6).to(device)).softmax(0)
            chosen.append(odds[int(odds.argmax())].log())
        return -(torch.stack(chosen) * torch.randn(len(chosen)).to(device)).sum()

    return _training(policy, loss)


def layer_drop(device: str) -> Step:
    kinds = [nn.SiLU, nn.Tanh, nn.Softplus] * 3
    blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 12), k()) for k in kinds)

    def loss(chance: random.Random) -> Tensor:
        x = torch.randn(5, 12).to(device)
        for block in [blocks[0], *(each for each in blocks[1:] if chance.random() < 0.75)]:
            x = x + block(x)
        return F.cross_entropy(x, torch.randint(12, (5,)).to(device))

    return _training(blocks.to(device), loss)


def tree(device: str) -> Step:
    sides = nn.ModuleList([nn.Linear(12, 12), nn.Linear(12, 12)]).to(device)

    def encode(chance: random.Random, leaves: int) -> Tensor:
        if leaves == 1:
            return torch.randn(1, 12).to(device)
        left = chance.randrange(1, leaves)
        return (sides[0](encode(chance, left)) + sides[1](encode(chance, leaves - left))).tanh()

    return _training(sides, lambda chance: encode(chance, chance.randint(3, 20)).square().sum())


def solver(device: str) -> Step:
    """The midpoint method, with as many steps as the interval needs."""
    slope = nn.Sequential(nn.Linear(3, 20), nn.Tanh(), nn.Linear(20, 3)).to(device)

    def loss(chance: random.Random) -> Tensor:
        y = torch.randn(7, 3).to(device)
        for _ in range(chance.randint(4, 30)):
            y = y + 0.1 * slope(y + 0.05 * slope(y))
        return y.abs().mean()

    return _training(slope, loss)


def packed(device: str) -> Step:
    layer = nn.GRU(5, 7).to(device)

    def loss(_chance: random.Random) -> Tensor:
        lengths = torch.randint(2, 15, (6,))
        x = torch.randn(int(lengths.max()), 6, 5).to(device)
        states, _ = layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return rnn.pad_packed_sequence(states)[0].square().mean()

    return _training(layer, loss)


def resized(device: str) -> Step:
    """Both the image and what it is resized to change."""
    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2)).to(device)

    def loss(chance: random.Random) -> Tensor:
        image = torch.randn(1, 3, chance.randint(33, 60), chance.randint(33, 60)).to(device)
        size = chance.randint(18, 30), chance.randint(18, 30)
        return layers(F.interpolate(image, size, mode="bilinear")).square().mean()

    return _training(layers, loss)


LOOPS = {each.__name__: each for each in (episodes, layer_drop, tree, solver, packed, resized)}


def python_rnn(device: str, length: int) -> Step:
    torch.manual_seed(0)
    cell = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 8)]).to(device)
    inputs = torch.randn(length, 2, 4).to(device)

    def loss(_chance: random.Random) -> Tensor:
        hidden = torch.zeros(2, 8, device=device)
        for x in inputs:
            hidden = (cell[0](x) + cell[1](hidden)).tanh()
        return hidden.square().mean()

    return _training(cell, loss)


def _live_tensors(number: int) -> tuple[float, float]:
    """The seconds of the first round of work on each of many tensors, and of a later one."""
    _C.forget_programs()
    tensors, seconds = [torch.randn(4).to("tpu") for _ in range(number)], []
    for _ in range(8):
        start = time.perf_counter()
        tensors = [x.sin() + 1 for x in tensors]
        tpu.synchronize()
        seconds.append(time.perf_counter() - start)
        tpu.wait_for_compiles()
    return seconds[0], min(seconds[-3:])


def _measure(step: Step, steps: int) -> tuple[list[float], list[int]]:
    """Each step's seconds, and the programs that it built, in the background too."""
    seconds, built = [], []
    for number in range(steps):
        tpu.reset_stats()
        start = time.perf_counter()
        step(number)
        seconds.append(time.perf_counter() - start)
        stats = tpu.stats()
        built.append(stats["compiles"] + stats["background_compiles"] + stats["disk_cache_hits"])
    return seconds, built


def main() -> None:
    print("| Loop | Programs | Most in 20 steps after step 30 | Steps 50 to 100, over the CPU's |")
    print("|---|--:|--:|--:|")
    for name, loop in LOOPS.items():
        (host, _), (device, built) = (_measure(loop(each), 100) for each in ("cpu", "tpu"))
        most = max(sum(built[i : i + 20]) for i in range(30, 81))
        print(f"| {name} | {sum(built)} | {most} | {sum(device[50:]) / sum(host[50:]):.1f} |")
        tpu.wait_for_compiles()
        _C.forget_programs()
    for length in (100, 1000):
        _C.forget_programs()
        tpu.reset_stats()
        python_rnn("tpu", length)(0)
        seconds = tpu.stats()["compile_seconds"]
        print(f"A recurrence of {length} steps in Python compiles for {seconds:.2f} s.")
    for number in (100, 1000, 10000):
        first, later = _live_tensors(number)
        print(f"{number} live tensors take {first:.2f} s at first, and then {later * 1e3:.1f} ms.")


if __name__ == "__main__":
    main()
