"""A few of the architectures that `make zoo` runs."""

import pytest
import torch
from zoo.check import Architecture, Training, largest_error


@pytest.mark.parametrize("name", ["mixtral", "swin", "wav2vec2", "DiTTransformer2DModel"])
def test_forward_and_backward(name):
    assert Architecture(name).run().failures == {}


@pytest.mark.parametrize("name", ["dlrm", "gcn-csr", "graph-batches", "jagged-transformer"])
def test_training(name):
    outcome = Training(name).run(steps=12)
    assert outcome.failures == {}
    assert outcome.launches <= 12 + 8


def test_ill_conditioned_gradients_are_near_the_exact_ones():
    outcome = Architecture("efficientnet").run()
    assert outcome.failures.keys() <= {"backward"}
    assert outcome.errors["backward against float64"] <= 1e-4


def test_a_wrong_or_missing_gradient_is_noticed():
    expected = {"large": torch.tensor([100.0]), "small": torch.tensor([2.0])}
    assert largest_error(expected | {"small": torch.tensor([3.0])}, expected, 0.01) == 0.5
    assert not largest_error(expected | {"small": torch.tensor([torch.nan])}, expected, 0.01) < 1
    with pytest.raises(AssertionError):
        largest_error({"large": expected["large"]}, expected, 0.01)
