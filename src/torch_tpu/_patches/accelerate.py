"""Stops Accelerate, and so Trainer, from training a separate copy on each rank of a job."""

from typing import Any

from torch_tpu._patches.registry import Function

_MESSAGE = """\
Accelerate has no distributed mode for the tpu device, so each of this job's ranks would train a \
copy of its own. To train as one job, set ACCELERATE_TORCH_DEVICE=tpu, call \
torch.distributed.init_process_group("tpu_dist"), and then make Accelerator(cpu=True) or \
TrainingArguments(use_cpu=True). The model still goes to the tpu device."""


def refuse_lone_ranks(initialize: Function) -> Function:
    def initialize_or_stop(self: Any, cpu: bool = False, **kwargs: Any) -> None:
        if not cpu and not self._shared_state:
            raise RuntimeError(_MESSAGE)
        initialize(self, cpu, **kwargs)

    return initialize_or_stop
