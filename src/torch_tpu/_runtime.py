"""Starts PJRT at the device's first use, and finishes its work at exit."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from torch_tpu import _C, _platform, _settings, _slices, _watching

_starting = threading.Lock()


def start() -> None:
    if _C.started():
        return
    with _starting:
        if not _C.started():
            _start(_settings.read())


@contextlib.contextmanager
def _without_info_logs() -> Iterator[None]:
    """A plugin reads its log level as it loads. Child processes should not inherit ours."""
    name = "TF_CPP_MIN_LOG_LEVEL"
    if name in os.environ:
        yield
        return
    os.environ[name] = "1"
    try:
        yield
    finally:
        del os.environ[name]


def _dump_hlo(native: _C.Settings) -> None:
    """XLA writes its own dumps as it compiles, so nothing may come from the disk cache."""
    if not native.dump_dir:
        raise ValueError("TORCH_TPU_DUMP_HLO=1 needs a folder in TORCH_TPU_DUMP_DIR")
    native.cache_dir = ""
    native.compile_options += [("xla_dump_to", os.path.join(native.dump_dir, "hlo"))]
    native.tpu_compile_options = [("xla_dump_to", os.path.join(native.dump_dir, "tpu_hlo"))]
    _watching.start(_watching.Watch(in_programs=True))


def _start(settings: _settings.Settings) -> None:
    plugin = _platform.prepare_plugin(settings)
    native = _C.Settings()
    native.plugin = plugin.path
    native.client_options = plugin.client_options
    native.compile_options = plugin.compile_options
    native.local_rank, native.local_ranks = settings.local_rank, settings.local_ranks
    native.cache_dir = settings.cache_dir
    native.cache_bytes = _settings.CACHE_BYTES
    native.dump_dir = settings.dump_dir
    if settings.dump_hlo:
        _dump_hlo(native)
    _C.forbid_fallback(settings.forbid_fallback)
    if settings.target:
        native.rehearsal_plugin = _platform.prepare_libtpu()
        native.rehearsal_topology = _slices.topology_name(settings.target, settings.cpu_devices)
    with _without_info_logs():
        _C.start(native)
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
    # A script that Ctrl-C has ended must not wait for the device again.
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    if _C.in_forked_child() or (interrupted and not hasattr(sys, "ps1")):
        return
    errors = []
    for device in range(_C.device_count()):
        try:
            _C.finish(device)
        except (IndexError, RuntimeError) as error:
            errors.append(error)
    if errors:
        raise errors[0]
