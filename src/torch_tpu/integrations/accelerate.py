"""For Accelerate, which has no distributed mode for the device."""

from torch_tpu import _patches


def enable() -> None:
    """Has the ranks of a job train as one, with DDP or FSDP2. Call it before `Accelerator`."""
    _patches.apply(_patches.ACCELERATE_JOBS)
