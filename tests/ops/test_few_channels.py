"""Convolutions of few channels, which a TPU gets in the forms that libtpu compiles."""

import pytest
import torch
from support import DEVICE, assert_matches, on_strict
from torch import nn

Precision = torch.tpu.Precision

#: Each with its batch.
LAYERS = {
    "stem": (lambda: nn.Conv2d(3, 16, 3, 2, 1), 8),
    "head": (lambda: nn.Conv2d(16, 3, 3, dilation=2), 8),
    "small batch": (lambda: nn.Conv2d(8, 8, 3), 2),
    "1-D": (lambda: nn.Conv1d(1, 8, 5, 3), 1),
    "3-D": (lambda: nn.Conv3d(2, 3, 2), 9),
    "grouped": (lambda: nn.Conv2d(16, 24, 3, groups=4), 8),
    "grouped, few outputs": (lambda: nn.Conv1d(16, 4, 3, groups=2), 3),
    "depthwise": (lambda: nn.Conv2d(16, 32, 3, 2, groups=16), 2),
    "transposed 1-D": (lambda: nn.ConvTranspose1d(3, 16, 4, 2), 8),
    "transposed, grouped": (lambda: nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2), 2),
    "transposed 3-D": (lambda: nn.ConvTranspose3d(8, 1, 2, 2), 2),
}


def largest_error(name, dtype, level):
    """Of the result and the gradients, as a share of each one's largest element."""

    def compute(device, dtype_there):
        torch.manual_seed(0)
        make, batch = LAYERS[name]
        layer = make().to(dtype).to(device, dtype_there)
        x = torch.randn(batch, layer.in_channels, *[7] * len(layer.kernel_size)).to(dtype)
        x = x.to(device, dtype_there).requires_grad_()
        with torch.tpu.precision(level):
            y = layer(x)
        weights = torch.randn(y.shape).to(dtype).to(device, dtype_there)
        return y, *torch.autograd.grad(y, [x, layer.weight], weights)

    pairs = zip(compute(DEVICE, dtype), compute("cpu", torch.float64), strict=True)
    return max(((a.cpu() - b).abs().max() / b.abs().max()).item() for a, b in pairs)


@pytest.mark.parametrize(
    ("dtype", "level", "most"),
    [
        (torch.float32, Precision.HIGHEST, 1e-6),
        (torch.float32, Precision.HIGH, 2**-15),
        (torch.float16, Precision.HIGHEST, 2**-10),
        (torch.float64, Precision.HIGHEST, 1e-14),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients(name, dtype, level, most):
    assert largest_error(name, dtype, level) < most


def test_infinities_nan_and_the_largest_float_pass_through():
    x = torch.ones(1, 2, 12)
    x[0, 0, ::3] = torch.tensor([torch.inf, -torch.inf, torch.nan, torch.finfo().max])
    weight = torch.tensor([0.5, -0.3, 0.7, 0.25]).view(1, 2, 2)
    assert_matches(torch.conv1d(x.to(DEVICE), weight.to(DEVICE)), torch.conv1d(x, weight))


def test_images_of_changing_size_and_number_share_programs():
    layer = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8))
    ours = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8)).to(DEVICE)
    ours.load_state_dict(layer.state_dict())
    for batch, size in [(3, 9), (4, 10), (5, 12), (4, 11)]:
        x = torch.randn(batch, 3, size, size)
        found, expected = (
            torch.autograd.grad(model(x.to(device)).square().mean(), list(model.parameters()))
            for model, device in [(ours, DEVICE), (layer, "cpu")]
        )
        assert_matches(found, expected)
    assert torch.tpu.stats()["padded_launches"] >= 2


def test_each_precision_has_its_own_accuracy_on_a_chip():
    on_strict(
        """
        from test_few_channels import Precision, largest_error
        ranges = {"DEFAULT": (2**-11, 2**-7), "HIGH": (1e-6, 2**-15), "HIGHEST": (0, 1e-6)}
        for name in ("stem", "depthwise", "transposed 3-D"):
            for level, (least, most) in ranges.items():
                error = largest_error(name, torch.float32, Precision[level])
                assert least <= error < most, (name, level, error)
        """,
        STRICT_PLUGIN_ROUNDING=1,
    )
