"""Takes back what an optimizer did on the host in a step that the device has undone.

A step is recorded before its error is known. The device restores its own tensors, but most
optimizers count their steps on the host.
"""

import collections
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_tpu import _C


@dataclasses.dataclass
class _Step:
    ticket: int
    optimizer: weakref.ref[Optimizer]
    device: int
    begin: int
    #: How many parameters had state before it.
    states: int
    #: The numbers that it found on the host, by their key in the state and their parameter's id.
    numbers: dict[str, dict[int, float]]
    #: The settings that it found in each group, where some optimizers count. Once it has ended,
    #: only those that it changed, since a scheduler changes others.
    settings: list[dict[str, Any]]
    #: The ids of the parameters whose steps it has counted, once it has ended.
    counted: list[int] = dataclasses.field(default_factory=list)
    #: Of optimizers that call each other, and of a subclass and its base, the innermost counts.
    has_inner: bool = False


class _Thread(threading.local):
    def __init__(self) -> None:
        #: A step that raises never ends.
        self.begun: collections.deque[_Step] = collections.deque(maxlen=8)


_tickets = itertools.count()
#: An error is known a few launches later, or never.
_REMEMBERED_STEPS = 64
#: By the id of their optimizer, for as long as that lives.
_recent: dict[int, collections.deque[_Step]] = {}
_thread = _Thread()


def _host_number(value: object) -> float | None:
    if isinstance(value, torch.Tensor):
        return value.item() if value.is_cpu and value.dim() == 0 else None
    return value if isinstance(value, int | float) else None


def _host_numbers(optimizer: Optimizer) -> dict[str, dict[int, float]]:
    states = {id(p): state for p, state in optimizer.state.items() if isinstance(state, dict)}
    sample = next(filter(None, states.values()), {})
    return {
        key: {
            p: n for p, state in states.items() if (n := _host_number(state.get(key))) is not None
        }
        for key, value in sample.items()
        if _host_number(value) is not None
    }


def _settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if isinstance(value, (int, float))}
        for group in optimizer.param_groups
    ]


def _set_number(state: dict[str, Any], key: str, number: float) -> None:
    now = state.get(key)
    state[key] = torch.full_like(now, number) if isinstance(now, torch.Tensor) else number


def _take_back(step: _Step, optimizer: Optimizer, is_last: bool) -> None:
    # Gradients that were never computed would raise again, even in `model.cpu()`.
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if parameter.grad is not None and _C.failed_to_launch(parameter.grad):
            parameter.grad = None
    if is_last:
        for group, settings in zip(optimizer.param_groups, step.settings, strict=False):
            group.update(settings)
    counted = set(step.counted)
    for index, (parameter, state) in enumerate(list(optimizer.state.items())):
        if index >= step.states and (is_last or id(parameter) in counted):
            del optimizer.state[parameter]
        elif is_last:
            for key, numbers in step.numbers.items():
                if id(parameter) in numbers:
                    _set_number(state, key, numbers[id(parameter)])
        elif id(parameter) in counted and (count := _host_number(state.get("step"))) is not None:
            _set_number(state, "step", count - 1)


def _take_back_undone_steps() -> None:
    if undone := set(_C.take_undone_steps()):
        for steps in list(_recent.values()):
            has_gone_on = False
            for step in reversed(list(steps)):
                if step.ticket not in undone:
                    has_gone_on = True
                elif (optimizer := step.optimizer()) is not None:
                    _take_back(step, optimizer, is_last=not has_gone_on)


def _await_checks_if_spread(optimizer: Optimizer) -> None:
    """No device can take back what another has written."""
    devices = {p.device for group in optimizer.param_groups for p in group["params"]}
    indices = sorted(device.index for device in devices if device.type == "tpu")
    for index in indices if len(indices) > 1 else ():
        _C.await_checks(index)


def _begin(optimizer: Optimizer, device: int) -> None:
    if _C.device_count() > 1:
        _await_checks_if_spread(optimizer)
    _take_back_undone_steps()
    ticket = next(_tickets)
    begin = _C.begin_optimizer_step(device, ticket)
    if begin is None:
        return
    before = len(optimizer.state), _host_numbers(optimizer), _settings(optimizer)
    step = _Step(ticket, weakref.ref(optimizer), device, begin, *before)
    if _thread.begun:
        _thread.begun[-1].has_inner = True
    _thread.begun.append(step)
    if id(optimizer) not in _recent:
        _recent[id(optimizer)] = collections.deque(maxlen=_REMEMBERED_STEPS)
        weakref.finalize(optimizer, _recent.pop, id(optimizer), None)
    _recent[id(optimizer)].append(step)


def _end(optimizer: Optimizer, device: int) -> None:
    while _thread.begun:
        step = _thread.begun.pop()
        if step.optimizer() is optimizer:
            groups = [] if step.has_inner else optimizer.param_groups
            step.counted = [id(p) for g in groups for p in g["params"] if p.grad is not None]
            step.settings = [
                {key: value for key, value in before.items() if now.get(key) != value}
                for before, now in zip(step.settings, _settings(optimizer), strict=False)
            ]
            makes_state = len(optimizer.state) > step.states
            _C.end_optimizer_step(step.device, step.begin, step.ticket, makes_state)
            break
    _C.after_optimizer_step(device)


def _device_of(optimizer: Optimizer) -> int | None:
    """That of its first trained parameter. Frozen ones may be on another."""
    device = None
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.is_cpu:
                continue
            if parameter.device.type != "tpu":
                return device
            device = parameter.device.index
            if parameter.requires_grad or parameter.grad is not None:
                return device
    return device


def _as_hook(action: Callable[[Optimizer, int], None]) -> Callable[..., None]:
    # PyTorch's optimizers break a compiled graph around their step anyway.
    uncompiled = torch._disable_dynamo(action)

    def hook(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        if (device := _device_of(optimizer)) is not None:
            (uncompiled if torch.compiler.is_compiling() else action)(optimizer, device)

    # After that break Dynamo would compile the hook by itself, and run its guards at every step.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(hook.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return hook


def install() -> None:
    _C.set_undo_listener(_take_back_undone_steps)
    register_optimizer_step_pre_hook(_as_hook(_begin))
    register_optimizer_step_post_hook(_as_hook(_end))
