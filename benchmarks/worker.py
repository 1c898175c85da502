"""A runner's process: it answers calls from `remote.Remote`, and owns every clock."""

import os
import pickle
import re
import traceback
from importlib.metadata import distributions
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks import runners, workloads

FIRST_STEPS = 5
PACKAGES = ("torch", "torch-tpu-pjrt", "xla-cpu-pjrt", "libtpu", "jax", "torch-xla", "torchax")


def _memory(field: str) -> int:
    # Unlike getrusage's figure, these are not inherited from the parent process.
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


class Worker:
    def load(self, runner: str) -> dict[str, str]:
        """Imports the framework, and returns the versions that this environment holds."""
        self.runner_type = runners.load(runner)
        self.idle_bytes = _memory("VmRSS")
        installed = {d.name.replace("_", "-"): d.version for d in distributions()}
        return {name: installed[name] for name in PACKAGES if name in installed}

    def start(self, workload: str, dtype: str) -> tuple[list[float], np.ndarray]:
        """When each of the first steps ended, counted from a model on the host, and its output.

        They share one batch, so that a training loss falls only if the gradients are right.
        """
        case = workloads.build(workload, dtype)
        self.steps = len(case.batches)
        outputs, ends = [], []
        begin = perf_counter()
        self.runner = self.runner_type(case)
        for _ in range(FIRST_STEPS):
            outputs.append(self.runner.step(0))
            self.runner.wait(outputs)
            ends.append(perf_counter() - begin)
        self.runner.wait_for_compiles()
        return ends, np.stack([self.runner.to_numpy(output) for output in outputs])

    def round(self) -> float:
        """Seconds a step. Outputs stay alive until the wait, or a lazy runner could skip them."""
        begin = perf_counter()
        outputs = [self.runner.step(batch) for batch in range(self.steps)]
        self.runner.wait(outputs)
        return (perf_counter() - begin) / self.steps

    def peak_bytes(self) -> int:
        """Peak resident memory above that of the idle framework. It includes the compiler's."""
        return _memory("VmHWM") - self.idle_bytes

    def stablehlo(self, workload: str, dtype: str) -> str:
        return self.runner_type(workloads.build(workload, dtype, fill_chip=True)).stablehlo()


def serve() -> None:
    calls, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not mix with the replies
    worker = Worker()
    while calls.peek(1):
        method, arguments = pickle.load(calls)
        reply: tuple[Any, str | None]
        try:
            reply = getattr(worker, method)(*arguments), None
        except Exception as error:
            traceback.print_exc()
            reply = None, f"{type(error).__name__}: {error}".splitlines()[0]
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
