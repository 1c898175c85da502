import os

import pytest

# Set before torch_tpu reads them. Each run compiles afresh, and leaves the user's cache alone.
os.environ.setdefault("TORCH_TPU_PLATFORM", "cpu")
os.environ["TORCH_TPU_FALLBACK"] = "error"
os.environ["TORCH_TPU_CACHE_DIR"] = ""
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

import torch

from torch_tpu import _C


def pytest_configure(config):
    config.addinivalue_line("markers", "full: too slow for `make test`; `make test-full` runs it")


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
