"""Takes back what an optimizer did on the host in a step that the device has undone.

A step is recorded before its error is known. The device restores its own tensors, but most
optimizers count their steps on the host.
"""

import collections
import itertools
import threading
import weakref
from typing import NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_tpu import _C


class _Step(NamedTuple):
    ticket: int
    optimizer: weakref.ref[Optimizer]
    #: The ids of the parameters that it updated.
    updated: list[int]
    #: How many parameters had state before it.
    states: int


_tickets = itertools.count()
#: An error is known a few launches later, or never.
_recent: collections.deque[_Step] = collections.deque(maxlen=64)
_thread = threading.local()


def _take_back(step: _Step, optimizer: Optimizer) -> None:
    updated = set(step.updated)
    # Gradients that were never computed would raise again, even in `model.cpu()`.
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if parameter.grad is not None and _C.failed_to_launch(parameter.grad):
            parameter.grad = None
    for index, (parameter, state) in enumerate(list(optimizer.state.items())):
        count = state.get("step")
        on_device = isinstance(count, torch.Tensor) and count.device.type == "tpu"
        if id(parameter) in updated and index >= step.states:
            del optimizer.state[parameter]
        elif id(parameter) in updated and count is not None and not on_device:
            state["step"] = count - 1


def take_back_undone_steps() -> None:
    if undone := _C.take_undone_steps():
        for step in reversed(list(_recent)):
            if step.ticket in undone and (optimizer := step.optimizer()) is not None:
                _take_back(step, optimizer)


def _before_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    if torch.compiler.is_compiling():
        return
    first = next((p for group in optimizer.param_groups for p in group["params"]), None)
    if first is None or first.device.type != "tpu" or not _C.started():
        return
    take_back_undone_steps()
    begin = _C.recording_position(first.device.index)
    if begin is not None:
        _thread.step = id(optimizer), first.device.index, begin, len(optimizer.state)


def _after_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    if torch.compiler.is_compiling():
        return
    # Of optimizers that call each other, and of a subclass and its base, the innermost counts.
    owner, device, begin, states = vars(_thread).pop("step", (None, 0, 0, 0))
    if owner != id(optimizer):
        return
    groups = optimizer.param_groups
    updated = [id(p) for group in groups for p in group["params"] if p.grad is not None]
    step = _Step(next(_tickets), weakref.ref(optimizer), updated, states)
    _recent.append(step)
    _C.note_optimizer_step(device, begin, step.ticket, len(optimizer.state) > states)


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
