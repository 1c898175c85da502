"""A PyTorch that has changed under a patch costs that patch's feature, and nothing else."""

import functools
import sys
import types

import pytest
from support import run_script

from torch_tpu import _patches
from torch_tpu._patches import registry


def test_all_fit_this_torch():
    assert registry.failures == []
    assert all(patch in registry.applied for patch in _patches.TORCH)


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    module.first, module.Closed = (lambda: 1), int
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setattr(registry, "applied", [])
    monkeypatch.setattr(registry, "failures", [])
    return module


def doubled(function):
    return lambda: 2 * function()


@pytest.mark.parametrize(
    ("second", "needs"),
    [
        ("library:renamed", ()),
        ("library:Renamed.method", ()),
        ("library.moved:first", ()),
        ("library:Closed.__abs__", ()),
        ("library:first", ("library:helper",)),
    ],
)
def test_a_patch_is_applied_whole_or_not_at_all(library, second, needs):
    make = functools.partial(registry.Patch, "Doubling", "There is no hook.")
    with pytest.warns(UserWarning, match="Doubling is turned off"):
        registry.apply(make({"library:first": doubled, second: doubled}, needs))
    assert (library.first(), len(registry.failures), registry.applied) == (1, 1, [])
    registry.apply(make({"library:first": doubled}))
    assert (library.first(), len(registry.failures), len(registry.applied)) == (2, 1, 1)


def test_the_device_works_without_one_and_doctor_names_it():
    source = """
        import torch
        del torch.autograd.profiler.profile._start_trace
        import torch_tpu
        from torch_tpu._tools.doctor import checks
        print(torch.ones(2).to("tpu") + 1, checks.attempt("patches"))
    """
    done = run_script(source, imports="os", TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert "torch_tpu: The device's part of torch.profiler is turned off" in done.stderr
    assert "tensor([2., 2.], device='tpu:0') Outcome(passed=False" in done.stdout
    assert "_start_trace" in done.stdout


def test_a_backward_pass_after_a_thread_that_used_fake_tensors():
    source = """
        import threading
        from torch._subclasses import FakeTensorMode

        def use_fake_tensors():
            with FakeTensorMode():
                torch.ones(1)

        x = torch.ones(1).to("tpu").requires_grad_()
        thread = threading.Thread(target=use_fake_tensors)
        thread.start()
        thread.join()
        (x * 2).backward()
        print(x.grad.item())
    """
    assert run_script(source).stdout == "2.0\n"
