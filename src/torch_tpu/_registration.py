"""Makes `tpu` a device of PyTorch."""

import contextlib
import sys

import torch

from torch_tpu import _C, _overrides, _platform, _runtime, _settings, tpu


def register() -> None:
    taken_by = torch._C._get_privateuse1_backend_name()
    if taken_by != "privateuseone":
        raise ImportError(
            f"PyTorch has one slot for an outside device, and {taken_by!r} is already in it"
        )
    torch.utils.rename_privateuse1_backend("tpu")
    # A bad setting is reported at the device's first use, and must not break the import.
    with contextlib.suppress(ValueError):
        _C.set_device_count(max(_platform.expected_devices(_settings.read()), 1))
    _C.set_starter(_runtime.start)
    _C.register_backend()
    torch._register_device_module("tpu", tpu)
    sys.modules["torch.tpu"] = tpu
    for name in ("amp", "memory", "random"):
        sys.modules[f"torch.tpu.{name}"] = getattr(tpu, name)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _overrides.install()
