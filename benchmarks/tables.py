"""A step over an embedding table with sparse gradients, beside the same step in JAX.

Ragged bags of ids are summed, and one or three layers follow.
"""

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks import environment
from torch_tpu import tpu

WIDTH, BAGS, IDS, RATE = 32, 4096, 32768, 0.01
SMALL, LARGE, ROUNDS, STEPS = 100_000, 10_000_000, 25, 10
NETWORKS = (WIDTH, 1), (WIDTH, 128, 128, 1)
Step = Callable[[], Any]


def batches(rows: int) -> list[list[np.ndarray]]:
    """The ids, where each bag begins, and each id's bag."""
    random, found = np.random.default_rng(0), []
    for _ in range(STEPS):
        ids, bags = (random.integers(n, size=IDS, dtype=np.int32) for n in (rows, BAGS))
        bags.sort()
        found.append([ids, bags.searchsorted(np.arange(BAGS)).astype(np.int32), bags])
    return found


def first_weights(widths: Sequence[int]) -> list[np.ndarray]:
    draw = np.random.default_rng(0).normal
    shapes = itertools.pairwise(widths)
    return [draw(0, shape[0] ** -0.5, shape).astype(np.float32) for shape in shapes]


def ours(rows: int, kind: str, widths: Sequence[int]) -> Step:
    table = nn.EmbeddingBag.from_pretrained(
        torch.full((rows, WIDTH), 0.1, device="tpu"), freeze=False, mode="sum", sparse=True
    )
    weights = [torch.from_numpy(x).to("tpu").requires_grad_() for x in first_weights(widths)]
    optimizer = getattr(torch.optim, kind)([table.weight, *weights], RATE)
    given = itertools.cycle([[torch.from_numpy(x).to("tpu") for x in b[:2]] for b in batches(rows)])

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        x: torch.Tensor = table(*next(given))
        for weight in weights[:-1]:
            x = (x @ weight).relu()
        loss = (x @ weights[-1] - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def in_jax(rows: int, kind: str, widths: Sequence[int]) -> Step:
    """It differentiates by the gathered rows, and scatters into a donated table."""
    import jax
    import jax.numpy as jnp

    def loss_of(found: Any, weights: Any, bags: Any) -> Any:
        x = jax.ops.segment_sum(found, bags, BAGS, indices_are_sorted=True)
        for weight in weights[:-1]:
            x = jax.nn.relu(x @ weight)
        return jnp.mean((x @ weights[-1] - 1) ** 2)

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

    state: Any = (
        jnp.full((rows, WIDTH), 0.1, jnp.float32),
        list(map(jnp.asarray, first_weights(widths))),
    )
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


def peak_bytes() -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def tables_at_the_peak(kind: str, widths: Sequence[int]) -> float:
    """The process's peak resident memory, in tables, from before the table is made."""
    timed_round(ours(SMALL, kind, widths))
    with open("/proc/self/clear_refs", "w") as control:
        control.write("5")  # resets the peak
    before = peak_bytes()
    step = ours(LARGE, kind, widths)
    for _ in range(3):
        timed_round(step)
    return (peak_bytes() - before) / (LARGE * WIDTH * 4)


def measure(kind: str, widths: Sequence[int]) -> str:
    peak = tables_at_the_peak(kind, widths)
    ways = [make(rows, kind, widths) for make in (ours, in_jax) for rows in (SMALL, LARGE)]
    losses = [timed_round(step)[1] for step in ways * 3][-4:]
    np.testing.assert_allclose(losses[:2], losses[2:], rtol=1e-2, atol=1e-4)
    tpu.wait_for_compiles()
    rounds = [[timed_round(step)[0] for step in ways] for _ in range(ROUNDS)]
    small, large, jax_small, jax_large = map(statistics.median, zip(*rounds, strict=True))
    ratios = large / small, jax_large / jax_small, large / jax_large, peak
    cells = f"{kind}, {len(widths) - 1}", f"{large * 1e3:.1f} ms", *(f"{x:.2f}" for x in ratios)
    return f"| {' | '.join(cells)} |"


def main() -> None:
    os.environ.update(environment.VARIABLES)
    print("| Step, layers | 10M rows | Over 100,000 | JAX's own | Over JAX | Peak, in tables |")
    print("|---|--:|--:|--:|--:|--:|")
    for kind, widths in itertools.product(("SGD", "Adagrad"), NETWORKS):
        print(measure(kind, widths), flush=True)


if __name__ == "__main__":
    main()
