"""When ops run, and how precisely they multiply."""

import contextlib
import enum
from collections.abc import Iterator

from torch_tpu import _C
from torch_tpu._runtime import startup


class EagerMode(enum.Enum):
    #: Ops are recorded, and run as one program when a value is read or a loop comes round.
    DEFER_AND_FUSE = 0
    #: Each op is a program of its own, launched at once.
    DEFER_NEVER = 1
    #: The same, and the call waits for it, so that an error is raised by the op that caused it.
    DEFER_NEVER_AND_LAUNCH_BLOCKING = _C.LAUNCH_BLOCKING


class Precision(enum.Enum):
    """The bfloat16 passes that a TPU spends on a float32 matmul or convolution."""

    DEFAULT = 1
    HIGH = 3
    HIGHEST = 6


_C.set_precision_objects(Precision.DEFAULT, Precision.HIGH, Precision.HIGHEST)


@contextlib.contextmanager
def set_eager_mode(mode: EagerMode) -> Iterator[None]:
    """Sets the mode of the whole process for a block."""
    startup.start()  # which may itself set the mode, from the environment
    previous = _C.eager_mode()
    _C.set_eager_mode(EagerMode(mode).value)
    try:
        yield
    finally:
        _C.set_eager_mode(previous)


@contextlib.contextmanager
def precision(level: Precision) -> Iterator[None]:
    """Sets the precision of this thread's ops in a block, and of their gradients."""
    if not isinstance(level, Precision):
        raise TypeError(f"Expected a torch.tpu.Precision, but got {level!r}")
    with in_context(_C.PRECISION_KEY, level):
        _C.note_precision_change()
        try:
            yield
        finally:
            _C.note_precision_change()


@contextlib.contextmanager
def fixed_shapes() -> Iterator[None]:
    """For a caller with a few shapes of its own choosing, each of which is to be one program."""
    previous = _C.exchange_fixed_shapes(True)
    try:
        yield
    finally:
        _C.exchange_fixed_shapes(previous)


@contextlib.contextmanager
def in_context(key: str, value: object) -> Iterator[None]:
    """Keeps `value` where the extension finds it, on this thread and on those of its gradients."""
    previous = _C.object_in_context(key)
    _C.set_in_context(key, value)
    try:
        yield
    finally:
        _C.set_in_context(key, previous)


_IN_FORCE = object()
_C.set_spmd_object(_IN_FORCE)


@contextlib.contextmanager
def fusing_collectives(key: str) -> Iterator[None]:
    """What is pending may differ between ranks, and so is no part of the block's programs."""
    _C.launch_pending(_C.current_device())
    with in_context(key, _IN_FORCE):
        yield
    _C.launch_pending(_C.current_device())
