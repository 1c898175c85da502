"""Float32 products carry the precision that the user asked for."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, program_text

Precision = torch.tpu.Precision


@pytest.fixture(autouse=True)
def default_precision():
    yield
    torch.set_float32_matmul_precision("highest")


def precisions(step):
    return re.findall(r"precision_config = \[#stablehlo<precision (\w+)>", program_text(step))


def differentiate(forward=contextlib.nullcontext, backward=contextlib.nullcontext):
    """A matmul, a convolution and attention, and their gradients.

    With fewer channels or a smaller batch, the convolution's passes would be written out.
    """
    x = torch.randn(8, 8, 2, 2).to(DEVICE).requires_grad_()

    def step():
        with forward():
            y = F.scaled_dot_product_attention(x @ x, F.conv2d(x, x[:, :, :1, :1]), x)
        with backward():
            return torch.autograd.grad(y.sum(), x)

    return precisions(step)


@pytest.mark.parametrize(
    ("setting", "expected"), [("highest", "HIGHEST"), ("high", "HIGH"), ("medium", "DEFAULT")]
)
def test_the_global_setting(setting, expected):
    torch.set_float32_matmul_precision(setting)
    assert set(differentiate()) == {expected}


def test_the_newer_setting():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert set(differentiate()) == {"HIGH"}


@pytest.mark.parametrize("level", Precision)
def test_gradients_have_the_precision_of_their_forward_block(level):
    torch.set_float32_matmul_precision("high" if level is Precision.HIGHEST else "highest")
    assert set(differentiate(forward=lambda: torch.tpu.precision(level))) == {level.name}


def test_a_block_around_backward_alone():
    found = differentiate(backward=lambda: torch.tpu.precision(Precision.DEFAULT))
    assert found[:4] == ["HIGHEST"] * 4
    assert set(found[4:]) == {"DEFAULT"}


@pytest.mark.parametrize("outer", [None, Precision.HIGH])
def test_a_block_leaves_the_gradient_of_an_earlier_op_alone(outer):
    x, weight = torch.randn(2, 2).to(DEVICE), torch.randn(2, 2).to(DEVICE).requires_grad_()

    def step():
        with torch.tpu.precision(outer) if outer else contextlib.nullcontext():
            y = x @ weight
        with torch.tpu.precision(Precision.DEFAULT):
            target = x @ x
        return torch.autograd.grad((y - target).square().sum(), weight)

    own = (outer or Precision.HIGHEST).name
    assert precisions(step) == [own, "DEFAULT", own]


def test_blocks_nest_and_end():
    x = torch.randn(2, 2).to(DEVICE)

    def step():
        with torch.tpu.precision(Precision.HIGH):
            with torch.tpu.precision(Precision.DEFAULT):
                y = x @ x
            y = y @ x
        return y @ x

    assert precisions(step) == ["DEFAULT", "HIGH", "HIGHEST"]


def test_another_type_is_refused():
    with pytest.raises(TypeError, match="Precision"), torch.tpu.precision("high"):
        pass
