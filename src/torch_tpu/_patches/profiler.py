"""The device's events in `torch.profiler`."""

import json
import os
import re
import socket
import time
import warnings
from pathlib import Path
from typing import Any

from torch_tpu import _C
from torch_tpu._patches.registry import Function
from torch_tpu._runtime import observers, startup

_TRACKS = ["compile", "launch", "run", "transfer", "wait", "fallback"]
_PROCESS = 0x7FFF0000  # no real process has this number


class _PluginTrace:
    """From now, or from when the plugin starts. A profile goes on without it if it fails."""

    def __init__(self) -> None:
        self._profiler: _C.PluginProfiler | None = None
        self._began = time.strftime("%Y_%m_%d_%H_%M_%S")
        self._space = b""
        if _C.started():
            self._start()
        else:
            startup.on_start[self] = self._start

    def _start(self) -> None:
        try:
            self._profiler = _C.PluginProfiler.start()
        except RuntimeError as error:
            warnings.warn(f"torch_tpu: {error}", stacklevel=1)

    def stop(self) -> None:
        startup.on_start.pop(self, None)
        profiler, self._profiler = self._profiler, None
        try:
            self._space = profiler.stop() if profiler else b""
        except RuntimeError as error:
            warnings.warn(f"torch_tpu: {error}", stacklevel=1)

    def save_beside(self, trace: Path) -> None:
        """Where XProf and TensorBoard look, if they are given the trace's folder."""
        if self._space:
            name = f"{self._began}_{trace.name.partition('.json')[0]}"
            run = trace.parent / "plugins" / "profile" / name
            run.mkdir(parents=True, exist_ok=True)
            (run / f"{socket.gethostname()}_{os.getpid()}.xplane.pb").write_bytes(self._space)


def record_while_tracing(start: Function) -> Function:
    def start_with_device(profile: Any, *args: Any, **kwargs: Any) -> None:
        events: list[tuple[_C.Event, str]] = []

        def listen(event: _C.Event, site: observers.Site) -> None:
            events.append((event, site.place))
            _C.report_to_profiler(f"tpu::{event.kind}", event.start, event.end)

        start(profile, *args, **kwargs)
        _C.take_finished_runs()
        profile._tpu_events, profile._tpu_watch = events, observers.Watch(listen, in_programs=True)
        observers.start(profile._tpu_watch)
        profile._tpu_trace = _PluginTrace() if profile.use_device == "tpu" else None

    return start_with_device


def stop_recording(stop: Function) -> Function:
    def stop_with_device(profile: Any, *exception: Any) -> Any:
        watch, device = vars(profile).pop("_tpu_watch", None), profile.use_device
        if watch is None:
            return stop(profile, *exception)
        try:
            if device == "tpu" and _C.started():
                _C.synchronize(_C.current_device())
        finally:
            observers.stop(watch)
            profile._tpu_events += [(run, "") for run in _C.take_finished_runs()]
            if profile._tpu_trace is not None:
                profile._tpu_trace.stop()
            # PyTorch would synchronize too, and so start the plugin for a profile of the CPU alone.
            profile.use_device = None if device == "tpu" else device
            result = stop(profile, *exception)
            profile.use_device = device
        return result

    return stop_with_device


def _track(events: list[tuple[_C.Event, str]], base: int) -> list[dict[str, Any]]:
    track: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": _PROCESS, "args": {"name": "tpu"}}
    ]
    for number, kind in enumerate(_TRACKS):
        where = {"pid": _PROCESS, "tid": number}
        track.append({"ph": "M", "name": "thread_name", **where, "args": {"name": kind}})
        free = 0
        for event, place in events:
            if event.kind == kind:
                start = min(max(event.start, free), event.end)  # a run begins after the one before
                free = event.end if kind == "run" else 0
                times = {"ts": (start - base) / 1e3, "dur": (event.end - start) / 1e3}
                details = {"args": {"what": event.name, "line": place}}
                track.append(
                    {"ph": "X", "cat": "tpu", "name": f"tpu::{kind}"} | where | times | details
                )
    return track


def add_device_track(export: Function) -> Function:
    def export_with_device(profile: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        result = export(profile, path, *args, **kwargs)
        if (events := getattr(profile, "_tpu_events", None)) and not str(path).endswith(".gz"):
            # PyTorch does not escape the names in its own events, so its text may not parse.
            text = Path(path).read_text()
            base = re.search(r'"baseTimeNanoseconds": *(\d+)', text)
            track = json.dumps(_track(events, int(base[1]) if base else 0))[1:-1]
            Path(path).write_text(text.replace('"traceEvents": [', f'"traceEvents": [{track},', 1))
        return result

    return export_with_device


def add_plugin_trace(export: Function) -> Function:
    def export_with_plugin(profile: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        result = export(profile, path, *args, **kwargs)
        if trace := getattr(profile.profiler, "_tpu_trace", None):
            trace.save_beside(Path(path))
        return result

    return export_with_plugin
