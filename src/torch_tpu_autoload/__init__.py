"""Decides whether a plain `import torch` adds the `tpu` device.

It stands outside `torch_tpu`, whose import always adds the device, and so takes
`torch.accelerator` from a GPU.
"""

import contextlib
import importlib
import os
import warnings
from pathlib import Path

from torch_tpu_autoload.chips import BY_PCI_DEVICE

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"


def list_chips() -> list[str]:
    """Reads the PCI bus, since starting libtpu would lock the chips against child processes."""
    found = []
    for device in PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
            # The vendor alone also matches virtual disks and network cards.
            if vendor == _GOOGLE and model in BY_PCI_DEVICE:
                found.append(BY_PCI_DEVICE[model])
    return found


def count_chips() -> int:
    return len(list_chips())


def load() -> None:
    if not (os.environ.get("TORCH_TPU_PLATFORM") or count_chips()):
        return
    try:
        importlib.import_module("torch_tpu")
    except Exception as error:
        # Raising would break `import torch`, and with it the build that repairs this.
        warnings.warn(f"The tpu device is not available: {error}", stacklevel=2)
