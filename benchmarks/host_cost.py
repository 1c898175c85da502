"""What a call of a 12-layer transformer costs the host, eager and compiled."""

import os
from collections.abc import Callable
from statistics import median
from time import perf_counter, thread_time

import torch

from benchmarks import environment, models

ROUNDS = 40


def _cost(model: Callable[..., torch.Tensor], tokens: torch.Tensor) -> tuple[float, float]:
    """The calling thread's processor time, launch included, and the time until the result."""
    host, wall = thread_time(), perf_counter()
    with torch.no_grad():
        output = model(tokens)  # noqa: F841 (alive, so that it is computed)
    torch.accelerator.synchronize()
    return thread_time() - host, perf_counter() - wall


def main() -> None:
    os.environ.update(environment.VARIABLES)
    import torch_tpu

    eager, tokens = models.GPT(12).eval().to("tpu"), torch.randint(1024, (1, 32)).to("tpu")
    ways = eager, torch.compile(eager)
    for model in ways * 5:
        _cost(model, tokens)
    torch_tpu.tpu.wait_for_compiles()
    rounds = [[_cost(model, tokens) for model in ways] for _ in range(ROUNDS)]
    for index, title in enumerate(["host", "until the result"]):
        plain, compiled = (median(each[way][index] for each in rounds) for way in (0, 1))
        print(
            f"{title}: eager {plain * 1e3:.2f} ms, compiled {compiled * 1e3:.2f} ms, "
            f"ratio {compiled / plain:.2f}"
        )


if __name__ == "__main__":
    main()
