"""The frameworks under comparison. Each module imports its own, so load one in a process."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.workloads import Case

OURS = "tpu"
# The peers multiply at DEFAULT precision as they come. Ours follows PyTorch, and so uses HIGHEST.
OURS_AS_IT_COMES = f"{OURS}-highest"
XLA_PEERS = ("jax", "torch_xla", "torchax", "jax_tuned")
TIMED = (OURS, f"{OURS}_compiled", "cpu", "jax", "torch_xla", "torchax")
PRICED = (OURS, OURS_AS_IT_COMES, *XLA_PEERS)


class Runner(ABC):
    """A case on one framework's device."""

    @abstractmethod
    def __init__(self, case: Case) -> None:
        """Moves the weights and every batch to the device."""

    @classmethod
    @abstractmethod
    def start_device(cls) -> None:
        """Loads the runtime, which like the imports happens before any clock starts."""

    @abstractmethod
    def step(self, batch: int) -> Any:
        """Starts a step on the batch of that index, and returns its output without waiting."""

    @abstractmethod
    def wait(self, outputs: list[Any]) -> None:
        """Returns once the device has finished `outputs` and every update of the state."""

    @abstractmethod
    def to_numpy(self, output: Any) -> np.ndarray:
        """A step's output, as float32."""

    def wait_for_compiles(self) -> None:  # noqa: B027 (most compile nothing in the background)
        """Returns once later steps will run on their final code."""

    def stablehlo(self) -> str:
        """The program of one step, with its donated arguments marked. XLA peers only."""
        raise NotImplementedError


def load(name: str) -> type[Runner]:
    runner: type[Runner] = import_module(f"{__name__}.{name}_runner").RUNNER
    runner.start_device()
    return runner
