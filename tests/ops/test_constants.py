"""Values that XLA can work out while it compiles are the same as those that it cannot."""

import pytest
import torch
import torch.nn.functional as F
from conformance.trial import constant
from support import DEVICE, assert_like_cpu, assert_matches

EXTREMES = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, 1, 0, -2])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64, torch.uint8], ids=str)
def test_integers_compare_with_their_sign(dtype):
    def program(device):
        zero = torch.zeros(2, dtype=dtype, device=device)
        compared = [op(zero, ~zero) for op in (torch.lt, torch.le, torch.gt, torch.ge)]
        return compared, (~zero).sign(), (~zero).abs(), torch.cat([zero, ~zero]).sort()[0]

    assert_like_cpu(program)


def test_indices_made_on_the_device():
    def program(device):
        x, zero = torch.arange(3.0).to(device), torch.zeros(2, dtype=torch.long, device=device)
        return x[zero], x[~zero], x[True], x[x.sum() > 0]

    assert_like_cpu(program)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_nan_survives(dtype):
    def program(device):
        zero = torch.zeros(2, dtype=dtype, device=device)
        nan, x = zero / zero, torch.ones(2, dtype=dtype).to(device)
        chosen = torch.where(zero.logical_not(), nan, x)
        pairs = [(nan, zero), (zero, nan), (chosen, zero), (nan, x)]
        extremes = [op(*pair) for op in (torch.maximum, torch.minimum) for pair in pairs]
        return extremes, nan.relu(), F.hardsigmoid(nan), F.softshrink(nan), nan.amax()

    assert_like_cpu(program)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_an_integer_zero_as_a_divisor_is_an_error(divide):
    zero = torch.zeros(2, dtype=torch.long, device=DEVICE)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        divide(~zero, zero).cpu()


def test_division_by_a_large_constant():
    a, b = EXTREMES[:, None], EXTREMES[:5]
    assert_matches(constant(a, DEVICE) / constant(b, DEVICE), a / b)


def test_a_convolution_of_constants_with_their_axes_in_another_order():
    x, weight = torch.randn(2, 6, 5, 8), torch.randn(8, 3, 3, 8)

    def convolve(x, weight):
        return F.conv2d(x.permute(0, 3, 1, 2), weight.permute(3, 0, 2, 1), stride=2, padding=2)

    actual = convolve(constant(x, DEVICE), constant(weight, DEVICE))
    assert_matches(actual, convolve(x, weight), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("op", [torch.eq, torch.add, torch.atan2], ids=lambda op: op.__name__)
def test_constants_that_xla_rearranges(op):
    x, y = torch.randint(3, (2, 3, 4, 5)).float()
    order = torch.tensor([2, 0, 1, 3])
    ours = [constant(each, DEVICE) for each in (x, order, y)]
    assert_matches(op(ours[0].index_select(1, ours[1]), ours[2]), op(x.index_select(1, order), y))


def test_a_mask_made_on_the_device_still_fuses():
    mask = torch.ones(8, 8, device=DEVICE).tril() * torch.eye(8, device=DEVICE)
    mask = mask + (torch.zeros(8, 8, device=DEVICE).T.exp())
    assert "optimization_barrier" not in torch.tpu.pending_program(mask)
