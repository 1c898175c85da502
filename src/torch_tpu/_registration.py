"""Makes `tpu` a device of PyTorch."""

import contextlib
import functools
import importlib
import signal
import sys

import torch

from torch_tpu import _C, _attention, _patches, tpu
from torch_tpu._runtime import (
    config,
    idle_notice,
    jax_guard,
    optimizer_steps,
    plugins,
    process_group,
    processes,
    startup,
)
from torch_tpu_autoload.chips import CHIPS, OVERLAP_OPTIONS

_library = torch.library.Library("torch_tpu", "IMPL")


def _ignore_profiling_timers() -> None:
    """libtpu starts timers that send SIGPROF, and Python does not know how it handles them.

    A library that restores the handlers that Python knows, as Lightning does after `fit`, would
    bring back the default, which ends the process. libtpu may later load on any thread, where this
    could not be done.
    """
    if signal.getsignal(signal.SIGPROF) is signal.SIG_DFL:
        with contextlib.suppress(ValueError):  # not on the main thread
            signal.signal(signal.SIGPROF, signal.SIG_IGN)


def _register_shapes() -> None:
    """Of our own ops that torch.compile may meet."""
    _library.impl("paged_attention", lambda query, *_: query.new_empty(query.shape), "Meta")
    _library.impl("weighted_quantile", lambda _x, _weights, mass: torch.empty_like(mass), "Meta")


def register() -> None:
    taken_by = torch._C._get_privateuse1_backend_name()
    if taken_by != "privateuseone":
        raise ImportError(
            f"PyTorch has one slot for an outside device, and {taken_by!r} is already in it"
        )
    torch.utils.rename_privateuse1_backend("tpu")
    # A bad setting is reported at the device's first use, and must not break the import.
    with contextlib.suppress(ValueError):
        settings = config.read()
        _C.set_device_count(max(plugins.expected_devices(settings), 1))
        _C.set_default_device(settings.local_rank)
    for name, chip in CHIPS.items():
        _C.add_chip(chip, OVERLAP_OPTIONS.get(name, {}))
    _C.set_starter(startup.start)
    _C.set_kernel_maker(functools.partial(importlib.import_module, "torch_tpu._kernels"))
    _C.register_backend()
    _attention.register()
    _register_shapes()
    torch._register_device_module("tpu", tpu)
    sys.modules["torch.tpu"] = tpu
    for name in ("amp", "distributed", "memory", "pallas", "random"):
        sys.modules[f"torch.tpu.{name}"] = getattr(tpu, name)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _patches.install()
    optimizer_steps.install()
    process_group.register()
    processes.register()
    jax_guard.install()
    idle_notice.install()
    _ignore_profiling_timers()
