"""torch_tpu: the CPU's code, unchanged, on another device."""

import torch
from torch import Tensor

import torch_tpu  # noqa: F401 (registers the device)
from benchmarks.runners.eager import Eager


class Tpu(Eager):
    device = "tpu:0"

    def wait(self, outputs: list[Tensor]) -> None:
        torch.tpu.synchronize()  # type: ignore[attr-defined]

    def wait_for_compiles(self) -> None:
        torch.tpu.wait_for_compiles()  # type: ignore[attr-defined]


RUNNER = Tpu
