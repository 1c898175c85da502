"""A step over an embedding table with sparse gradients, beside the same step in JAX.

Ragged bags of ids are summed, and a small network follows. `python -m benchmarks.tables` runs it.
"""

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from benchmarks import environment
from torch_tpu import tpu

WIDTH, HIDDEN, BAGS, IDS, RATE = 32, 128, 4096, 32768, 0.01
SMALL, LARGE, ROUNDS, STEPS = 100_000, 10_000_000, 9, 10
Step = Callable[[], Any]


def batches(rows: int) -> list[list[np.ndarray]]:
    """The ids, where each bag begins, and each id's bag."""
    random, found = np.random.default_rng(0), []
    for _ in range(STEPS):
        ids, bags = (random.integers(n, size=IDS, dtype=np.int32) for n in (rows, BAGS))
        bags.sort()
        found.append([ids, bags.searchsorted(np.arange(BAGS)).astype(np.int32), bags])
    return found


def first_weights() -> list[np.ndarray]:
    draw = np.random.default_rng(0).normal
    shapes = (WIDTH, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, 1)
    return [draw(0, shape[0] ** -0.5, shape).astype(np.float32) for shape in shapes]


def ours(rows: int, kind: str) -> Step:
    table = nn.EmbeddingBag.from_pretrained(
        torch.full((rows, WIDTH), 0.1, device="tpu"), freeze=False, mode="sum", sparse=True
    )
    weights = [torch.from_numpy(x).to("tpu").requires_grad_() for x in first_weights()]
    optimizer = getattr(torch.optim, kind)([table.weight, *weights], RATE)
    given = itertools.cycle([[torch.from_numpy(x).to("tpu") for x in b[:2]] for b in batches(rows)])

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        x: torch.Tensor = table(*next(given))
        loss = (((x @ weights[0]).relu() @ weights[1]).relu() @ weights[2] - 1).square().mean()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        return loss

    return step


def in_jax(rows: int, kind: str) -> Step:
    """It differentiates by the gathered rows, and scatters into a donated table."""
    import jax
    import jax.numpy as jnp

    def loss_of(found: Any, weights: Any, bags: Any) -> Any:
        sums = jax.ops.segment_sum(found, bags, BAGS, indices_are_sorted=True)
        hidden = jax.nn.relu(jax.nn.relu(sums @ weights[0]) @ weights[1])
        return jnp.mean((hidden @ weights[2] - 1) ** 2)

    def adagrad(weight: Any, squares: Any, grad: Any) -> tuple[Any, Any]:
        squares = squares + grad**2
        return weight - RATE * grad / (jnp.sqrt(squares) + 1e-10), squares

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, ids: Any, bags: Any) -> Any:
        table, weights, *sums = state
        loss, (grad, grads) = jax.value_and_grad(loss_of, (0, 1))(table[ids], weights, bags)
        if kind == "SGD":
            weights = [w - RATE * g for w, g in zip(weights, grads, strict=True)]
            return (table.at[ids].add(-RATE * grad), weights), loss
        at, inverse = jnp.unique(ids, return_inverse=True, size=ids.size, fill_value=rows)
        grad = jax.ops.segment_sum(grad, inverse, ids.size)
        new, squares = adagrad(table[at], sums[0][at], grad)
        weights, others = map(list, zip(*map(adagrad, weights, sums[1], grads), strict=True))
        return (table.at[at].set(new), weights, sums[0].at[at].set(squares), others), loss

    state: Any = jnp.full((rows, WIDTH), 0.1, jnp.float32), list(map(jnp.asarray, first_weights()))
    if kind == "Adagrad":
        state += jax.tree.map(jnp.zeros_like, state)
    given = itertools.cycle([list(map(jnp.asarray, batch[::2])) for batch in batches(rows)])

    def step() -> Any:
        nonlocal state
        state, loss = update(state, *next(given))
        return loss

    return step


def timed_round(step: Step) -> tuple[float, float]:
    start = time.perf_counter()
    for _ in range(STEPS):
        loss = step()
    last = loss.item()
    return (time.perf_counter() - start) / STEPS, last


def tables_at_the_peak(kind: str) -> float:
    """The process's peak resident memory, in tables, from before the table is made."""
    timed_round(ours(SMALL, kind))
    with open("/proc/self/clear_refs", "w") as control:
        control.write("5")
    before = psutil.Process().memory_info().rss
    step = ours(LARGE, kind)
    for _ in range(3):
        timed_round(step)
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    return float((peak - before) / (LARGE * WIDTH * 4))


def measure(kind: str) -> str:
    peak = tables_at_the_peak(kind)
    ways = [make(rows, kind) for make in (ours, in_jax) for rows in (SMALL, LARGE)]
    losses = [timed_round(step)[1] for step in ways * 3][-4:]
    np.testing.assert_allclose(losses[:2], losses[2:], rtol=1e-2, atol=1e-4)
    tpu.wait_for_compiles()
    rounds = [[timed_round(step)[0] for step in ways] for _ in range(ROUNDS)]
    small, large, jax_small, jax_large = map(statistics.median, zip(*rounds, strict=True))
    ratios = large / small, jax_large / jax_small, large / jax_large, peak
    return f"| {kind} | {large * 1e3:.1f} ms | {' | '.join(f'{x:.2f}' for x in ratios)} |"


def main() -> None:
    os.environ.update(environment.VARIABLES)
    print("| Optimizer | 10 million rows | Over 100,000 | JAX's own | Over JAX | Peak, in tables |")
    print("|---|--:|--:|--:|--:|--:|")
    for kind in ("SGD", "Adagrad"):
        print(measure(kind), flush=True)


if __name__ == "__main__":
    main()
