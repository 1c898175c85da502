"""Accelerate, and so Trainer, in a job. Left alone, it would train a separate copy on each rank."""

import os
from typing import Any

import torch

from torch_tpu import tpu
from torch_tpu._patches.registry import Function

_MESSAGE = """\
Accelerate has no distributed mode for the tpu device, so each of this job's ranks would train a \
copy of its own. To train as one job, first call torch_tpu.integrations.accelerate.enable(), or \
for Trainer torch_tpu.integrations.transformers.enable()."""


def refuse_lone_ranks(initialize: Function) -> Function:
    def initialize_or_stop(self: Any, cpu: bool = False, **kwargs: Any) -> None:
        if not cpu and not self._shared_state and self._prepare_backend()[1] == "NO":
            raise RuntimeError(_MESSAGE)
        initialize(self, cpu, **kwargs)

    return initialize_or_stop


def _is_ours() -> bool:
    return tpu.is_available() and torch.accelerator.current_accelerator() == torch.device("tpu")


def join_the_job(prepare_backend: Function) -> Function:
    def prepare(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> tuple[str | None, Any]:
        backend, mode = prepare_backend(self, cpu, *args, **kwargs)
        if cpu or mode != "NO" or os.environ.get("LOCAL_RANK", "-1") == "-1" or not _is_ours():
            return backend, mode
        # Its modes are a closed enum. This one asks for nothing of CUDA but the device itself.
        return backend or "tpu_dist", type(mode).MULTI_GPU

    return prepare


def take_the_ranks_device(set_device: Function) -> Function:
    def set_ours(self: Any) -> None:
        if self.device is None and self.distributed_type == "MULTI_GPU" and _is_ours():
            self.device = torch.device("tpu", self.local_process_index)
            tpu.set_device(self.device)
        set_device(self)

    return set_ours
