import importlib.util

import pytest

NEEDS = "needs torchvision beside the newest torch (`make test-libraries`)"


@pytest.fixture(autouse=True)
def _with_torchvision():
    if importlib.util.find_spec("torchvision") is None:
        pytest.skip(NEEDS)
