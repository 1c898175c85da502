import os

import pytest

# Set before torch_tpu reads them. Each run compiles afresh, and leaves the user's cache alone.
os.environ.setdefault("TORCH_TPU_PLATFORM", "cpu")
os.environ["TORCH_TPU_FALLBACK"] = "error"
os.environ["TORCH_TPU_CACHE_DIR"] = ""
# Counts and bits must not depend on when a compile in the background ends.
os.environ.setdefault("TORCH_TPU_QUICK_COMPILES", "0")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"

import torch
from support import STRICT, has_libtpu

from torch_tpu import _C
from torch_tpu._runtime import plugins

NEEDS_LIBTPU = "needs libtpu, the TPU's compiler, which is not installed"


def pytest_addoption(parser):
    parser.addoption("--require-libtpu", action="store_true", help="fail without it, and skip none")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: too slow for `make test`; `make test-full` runs it")
    config.addinivalue_line("markers", "libtpu: needs it; `make test-tpu-compiler` runs it")
    if config.getoption("--require-libtpu") and not has_libtpu():
        raise pytest.UsageError(f"This run {NEEDS_LIBTPU}.")


def pytest_collection_modifyitems(items):
    for item in [] if has_libtpu() else items:
        if item.get_closest_marker("libtpu"):
            item.add_marker(pytest.mark.skip(reason=NEEDS_LIBTPU))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(NEEDS_LIBTPU in str(report.longrepr) for report in skipped):
        message = f"NOT RUN: {count} test(s). Each {NEEDS_LIBTPU} (`make test-tpu-compiler`)."
        terminalreporter.write_line(message, yellow=True)


@pytest.fixture
def strict_compiler(monkeypatch):
    """Rehearsals and estimates compile with the strict plugin, here and in scripts."""
    assert STRICT.exists(), "Run `make strict-plugin` first"
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(STRICT))


@pytest.fixture(params=["strict", pytest.param("libtpu", marks=pytest.mark.libtpu)])
def compiler(request):
    """The same, and then with libtpu itself."""
    if request.param == "strict":
        request.getfixturevalue("strict_compiler")


@pytest.fixture
def no_libtpu(monkeypatch):
    monkeypatch.setattr(plugins, "can_load_libtpu", lambda: False)


@pytest.fixture(params=["model", pytest.param("libtpu", marks=pytest.mark.libtpu)])
def source(request):
    """Where an estimate's cycles and memory come from."""
    if request.param == "model":
        request.getfixturevalue("no_libtpu")
    return request.param


@pytest.fixture(autouse=True)
def fresh_device():
    """No pending work, error, count or bucket passes from one test to the next."""
    torch.tpu.synchronize()
    torch.tpu.reset_stats()
    _C.forget_sizes()
    torch.manual_seed(0)
    yield
    torch.tpu.synchronize()


@pytest.fixture
def fallback_allowed():
    _C.forbid_fallback(False)
    yield
    _C.forbid_fallback(True)
