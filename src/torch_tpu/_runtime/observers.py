"""Where in the user's code things happen, and who is told of them."""

import contextlib
import functools
import itertools
import os
import sys
import sysconfig
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_tpu import _C

_OURS = (
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{Path(torch.__file__).parent}{os.sep}",
    "<frozen",
)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
#: A scope's name may hold the step's number. Past this many sites, new ones are only their lines.
_MOST_SITES = 1 << 16


@dataclass(frozen=True)
class Site:
    file: str = "unknown"
    line: int = 0
    module: str = ""
    scopes: str = ""

    @property
    def place(self) -> str:
        inside = self.file.startswith(os.getcwd() + os.sep)
        return f"{os.path.relpath(self.file) if inside else self.file}:{self.line}"

    @property
    def label(self) -> str:
        """What goes before an op's name in a program."""
        return "".join(f"{part} | " for part in (self.place, self.module, self.scopes) if part)


@dataclass(frozen=True, eq=False)
class Watch:
    listener: Callable[[_C.Event, Site], None] | None = None
    #: Whether each op is to know its site, which slows recording down.
    wants_sites: bool = True
    #: Whether programs name the sites of their ops, which makes them new to the disk cache.
    in_programs: bool = False
    #: Called when a module that is inside no other has returned.
    after_model: Callable[[torch.nn.Module], None] | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[tuple[torch.nn.Module, str]] = []
        self.scopes: list[str] = []


sites = [Site()]
_numbers: dict[Site, int] = {}
_watches: list[Watch] = []
#: A checkpoint calls a layer again by itself, and on another thread.
_module_names = WeakIdKeyDictionary()
_epochs = itertools.count(1)
_hooks = contextlib.ExitStack()
_thread = _Thread()
_lock = threading.RLock()
_compiles: Counter[Any] = Counter()
_warned: set[tuple[str, int]] = set()


def current() -> Site:
    """The innermost line of the user's own files, or else of a library other than PyTorch."""
    frame: Any = sys._getframe()
    best: tuple[str, int] | None = None
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith((*_OURS, "<eval_with_key")):
            if not file.startswith(_INSTALLED):
                best = file, frame.f_lineno
                break
            best = best or (file, frame.f_lineno)
        frame = frame.f_back
    module = _thread.modules[-1][1] if _thread.modules else ""
    return Site(*best or ("unknown", 0), module, "/".join(_thread.scopes))


def _current_number() -> int:
    site = current()
    with _lock:
        if len(sites) >= _MOST_SITES and site not in _numbers:
            site = Site(site.file, site.line)
        if site not in _numbers:
            sites.append(site)
            _numbers[site] = _C.add_site(site.label)
        return _numbers[site]


def _warn_of_recompiles(event: _C.Event, site: Site) -> None:
    line = site.file, site.line
    if line in _warned:
        return
    _compiles[line] += 1
    _compiles[line, event.shapeless_hash] += not event.padded
    same_ops = _compiles[line, event.shapeless_hash]
    if _compiles[line] >= _C.RECOMPILES_OF_ANYTHING or same_ops >= _C.RECOMPILES_OF_SAME_OPS:
        _warned.add(line)
        message = (
            f"torch_tpu: this line has compiled {_compiles[line]} programs. To see what keeps "
            "changing, run the script with `python -m torch_tpu explain`."
        )
        warnings.warn_explicit(message, UserWarning, *line)


def _deliver(events: list[_C.Event]) -> None:
    site = current()
    for event in events:
        if event.kind == "warning":
            warnings.warn_explicit(f"torch_tpu: {event.name}", UserWarning, site.file, site.line)
            continue
        if event.kind == "compile" and not event.is_part:
            _warn_of_recompiles(event, site)
        for watch in list(_watches):
            if watch.listener is not None:
                watch.listener(event, site)


def _enter_module(module: torch.nn.Module, _args: Any) -> None:
    if torch.compiler.is_compiling():
        return
    kind = type(module).__name__
    if not _thread.modules and module not in _module_names:
        _module_names.update((each, name) for name, each in module.named_modules(prefix=kind))
    outer = _thread.modules[-1][1] if _thread.modules else ""
    _thread.modules.append((module, _module_names.get(module, f"{outer}.{kind}")))


def _leave_module(module: torch.nn.Module, _args: Any, _output: Any) -> None:
    if torch.compiler.is_compiling() or not _thread.modules or _thread.modules[-1][0] is not module:
        return
    _thread.modules.pop()
    for watch in [] if _thread.modules else list(_watches):
        if watch.after_model is not None:
            watch.after_model(module)


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(wrap(original)))
    try:
        yield
    finally:
        setattr(owner, name, original)


def _install_hooks(modules: bool) -> None:
    def entering(enter: Any) -> Any:
        return lambda self: (_thread.scopes.append(self.name), enter(self))[1]  # type: ignore[func-returns-value]

    def leaving(leave: Any) -> Any:
        def leave_scope(self: Any, *exception: Any) -> Any:
            del _thread.scopes[-1:]
            return leave(self, *exception)

        return leave_scope

    scope, hooks = torch.autograd.profiler.record_function, torch.nn.modules.module
    _hooks.enter_context(replaced(scope, "__enter__", entering))
    _hooks.enter_context(replaced(scope, "__exit__", leaving))
    if modules:
        _hooks.enter_context(hooks.register_module_forward_pre_hook(_enter_module))
        _hooks.enter_context(hooks.register_module_forward_hook(_leave_module, always_call=True))


def _apply() -> None:
    _hooks.close()
    if _watches:
        _install_hooks(modules=any(watch.after_model for watch in _watches))
    else:
        _thread.modules, _thread.scopes = [], []
        _module_names.clear()
    epoch = next(_epochs) if any(watch.listener for watch in _watches) else 0
    wants_sites = any(watch.wants_sites for watch in _watches)
    _C.watch(epoch, wants_sites, any(watch.in_programs for watch in _watches))


def start(watch: Watch) -> None:
    with _lock:
        _watches.append(watch)
        _apply()


def stop(watch: Watch) -> None:
    with _lock:
        _watches.remove(watch)
        _apply()


@contextlib.contextmanager
def watching(watch: Watch) -> Iterator[None]:
    start(watch)
    try:
        yield
    finally:
        stop(watch)


_C.set_watcher(_deliver, _current_number)
