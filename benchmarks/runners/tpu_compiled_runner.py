"""torch_tpu, with the model and the optimizer's step under torch.compile."""

import torch

from benchmarks.runners.tpu_runner import Tpu
from benchmarks.workloads import Case


class Compiled(Tpu):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.forward, self.update = torch.compile(self.forward), torch.compile(self.update)


RUNNER = Compiled
