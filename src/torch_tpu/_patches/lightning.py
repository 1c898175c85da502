"""Lets Lightning's batch-size finder see that the device is out of memory."""

import torch

from torch_tpu._patches.registry import Function


def know_the_error_by_type(is_oom_error: Function) -> Function:
    return lambda error: isinstance(error, torch.OutOfMemoryError) or is_oom_error(error)
