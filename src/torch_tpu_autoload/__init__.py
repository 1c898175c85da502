"""Decides whether a plain `import torch` adds the `tpu` device.

It stands outside `torch_tpu`, whose import always adds the device, and so takes
`torch.accelerator` from a GPU.
"""

import contextlib
import importlib
import os
import warnings
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# The vendor alone also matches virtual disks and network cards.
_CHIP_IDS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}


def count_chips() -> int:
    """Reads the PCI bus, since starting libtpu would lock the chips against child processes."""
    count = 0
    for device in PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
            count += vendor == _GOOGLE and model in _CHIP_IDS
    return count


def load() -> None:
    if not (os.environ.get("TORCH_TPU_PLATFORM") or count_chips()):
        return
    try:
        importlib.import_module("torch_tpu")
    except ImportError as error:
        # Raising would break `import torch`, and with it the build that repairs this.
        warnings.warn(f"The tpu device is not available: {error}", stacklevel=2)
