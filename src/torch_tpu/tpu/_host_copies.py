"""Reading a value while the device goes on with later work."""

import torch
from torch import Tensor

from torch_tpu import _C


class HostCopy:
    """What `copy_to_host_async` returns."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        if tensor.device.type == "tpu":
            _C.launch_pending(tensor.device.index)

    def wait(self) -> Tensor:
        """The value, on the CPU. It raises the errors of the work up to its own launch."""
        if self._tensor.device.type == "tpu" and type(self._tensor) is Tensor:
            self._tensor = _C.read_launched(self._tensor)
        return self._tensor.cpu()


def copy_to_host_async(tensor: Tensor) -> HostCopy:
    """Launches all pending work. Waiting for this value then waits for no later launch."""
    return HostCopy(tensor)
