"""A token's time with a cache of another layout or capacity, which holds as many tokens."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import models
from torch_tpu import tpu

BATCH, POSITION, CAPACITY, ROUNDS, TOKENS = 8, 200, 256, 15, 10


def decoder(capacity: int, stacked: bool, dtype: torch.dtype) -> Callable[[], object]:
    model = models.GPT(4, context=capacity).eval().to("tpu", dtype)
    cache: Any = model.new_cache(BATCH)
    if stacked:
        cache = torch.stack([torch.stack(both) for both in cache])
    tokens, position = torch.zeros(BATCH, 1, dtype=torch.long), torch.tensor([POSITION])
    given = tokens.to("tpu"), position.to("tpu")
    return lambda: model.decode(*given, cache).cpu()


@torch.no_grad()
def median_seconds(dtype: torch.dtype) -> list[float]:
    ways = [decoder(CAPACITY * n, stacked, dtype) for n in (1, 10) for stacked in (False, True)]
    for token in ways * 3:
        token()
    tpu.wait_for_compiles()
    seconds: list[list[float]] = [[] for _ in ways]
    for _ in range(ROUNDS):
        for token, own in zip(ways, seconds, strict=True):
            start = time.perf_counter()
            for _ in range(TOKENS):
                token()
            own.append((time.perf_counter() - start) / TOKENS)
    return [statistics.median(each) for each in seconds]


def main() -> None:
    print("| Dtype | A list of tensors | Stacked | Ten times the capacity | Both |")
    print("|---|--:|--:|--:|--:|")
    for dtype in (torch.float32, torch.bfloat16):
        first, *others = median_seconds(dtype)
        ratios = " | ".join(f"{each / first:.2f}" for each in others)
        print(f"| {dtype} | {first * 1e3:.2f} ms | {ratios} |", flush=True)
