import contextlib
import warnings

import pytest
import torch

import torch_tpu
from torch_tpu import _C


@contextlib.contextmanager
def kernels(mode):
    _C.forget_programs()
    _C.set_kernel_mode(getattr(_C.KernelMode, mode))
    try:
        yield
        torch.tpu.synchronize()
    finally:
        _C.set_kernel_mode(_C.KernelMode.auto)
        _C.forget_programs()


@pytest.fixture(params=["off", "interpret"])
def mode(request):
    """The reference and then the kernels, for which nothing may stand in."""
    with kernels(request.param), warnings.catch_warnings():
        warnings.filterwarnings("error", "torch_tpu: Plain XLA")
        yield request.param


@pytest.fixture
def choices():
    """Gives, for each op that has run, "yes" or why it took no kernel."""
    with torch_tpu.explain() as found:
        yield lambda: [row["used"] for row in found.tables()["kernels"].rows]


@pytest.fixture
def kernel_expected(mode, choices):
    """Nothing but the setting may have kept a kernel away, so a mask was understood."""
    yield
    assert set(choices()) == {"yes" if mode == "interpret" else "no: TORCH_TPU_KERNELS is off"}
