"""Starts PJRT at the device's first use, and finishes its work at exit."""

import atexit
import contextlib
import dataclasses
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable

from torch_tpu import _C
from torch_tpu._runtime import config, jax_guard, observers, plugins, slices
from torch_tpu._runtime.jobs import Job
from torch_tpu_autoload import count_chips

_starting = threading.Lock()
#: Each is called once, when the plugin has started.
on_start: dict[object, Callable[[], None]] = {}


def start(job: Job | None = None) -> None:
    if _C.started():
        return
    with _starting:
        if not _C.started():
            _start(config.read(), job)
            while on_start:
                on_start.popitem()[1]()


def count_devices() -> None:
    """Starts the plugin, unless the devices are chips, which can be counted without taking them.

    A rank may choose its device before it joins the group that says which chip is its own.
    """
    if not _C.started() and not (count_chips() and plugins.may_be_libtpu(config.read())):
        start()


def _dump_hlo(native: _C.Settings) -> None:
    """XLA writes its own dumps as it compiles, so nothing may come from the disk cache."""
    if not native.dump_dir:
        raise ValueError("TORCH_TPU_DUMP_HLO=1 needs a folder in TORCH_TPU_DUMP_DIR")
    native.cache_dir = ""
    native.quick_compiles = False
    native.compile_options += [("xla_dump_to", os.path.join(native.dump_dir, "hlo"))]
    native.tpu_compile_options = [("xla_dump_to", os.path.join(native.dump_dir, "tpu_hlo"))]
    observers.start(observers.Watch(in_programs=True))


def _awaited() -> str:
    names = ("TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES")
    lists = (slices.listed(os.environ, name) for name in names)
    others = next((each for each in lists if len(each) > 1), None)
    if others is None:
        return "the PJRT plugin to start, which on a pod takes every host"
    shown = ", ".join(others[:8] + ["..."] * (len(others) > 8))
    return f"all {len(others)} processes of the slice to start the TPU ({shown})"


def _start_plugin(native: _C.Settings) -> None:
    try:
        with plugins.defaults_for_loading({"TF_CPP_MIN_LOG_LEVEL": "1"}):
            _C.start(native)
    except RuntimeError as error:
        if multiprocessing.parent_process() and count_chips() and not native.local_ranks:
            error.add_note(
                "A process that uses the tpu device takes all the chips of its host. To take one, "
                "each rank must call init_process_group first, and their parent must not use it."
            )
        raise


def _start(settings: config.Settings, job: Job | None) -> None:
    if job is not None:
        settings = dataclasses.replace(
            settings, local_rank=job.local_rank, local_ranks=job.local_ranks
        )
    if plugins.may_be_libtpu(settings):
        jax_guard.check_chip_is_free()
    plugin = plugins.prepare_plugin(settings, job)
    native = _C.Settings()
    native.awaited, native.timeout = _awaited(), settings.timeout
    native.plugin = plugin.path
    native.client_options = plugin.client_options
    native.compile_options = plugin.compile_options
    native.local_rank, native.local_ranks = settings.local_rank, settings.local_ranks
    native.cache_dir = settings.cache_dir
    native.cache_bytes = _C.DISK_CACHE_BYTES
    native.dump_dir = settings.dump_dir
    native.quick_compiles = settings.quick_compiles
    if settings.dump_hlo:
        _dump_hlo(native)
    _C.set_kernel_mode(getattr(_C.KernelMode, settings.kernels))
    _C.forbid_fallback(settings.forbid_fallback)
    with contextlib.ExitStack() as loading:
        if settings.target:
            by_path = plugin.path if os.path.isfile(settings.platform) else ""
            native.rehearsal_plugin = loading.enter_context(plugins.loading_libtpu(by_path))
            native.rehearsal_topology = slices.topology_name(settings.target, settings.cpu_devices)
        _start_plugin(native)
    if settings.launch_blocking:
        _C.set_eager_mode(_C.LAUNCH_BLOCKING)
    atexit.register(_finish)
    if not settings.platform and _C.platform() == "cpu":
        print(
            "torch_tpu: no TPU chip was found, so the tpu device runs on XLA's CPU plugin "
            "(TORCH_TPU_PLATFORM=cpu silences this).",
            file=sys.stderr,
        )


def _finish() -> None:
    if _C.in_forked_child():
        return
    _C.drain_autograd_threads()
    # A script that Ctrl-C has ended must not wait for the device again.
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        return
    errors = []
    for device in range(_C.device_count()):
        try:
            _C.finish(device)
        except (IndexError, RuntimeError) as error:
            errors.append(error)
    if errors:
        _C.fail_at_exit()
        raise errors[0]
