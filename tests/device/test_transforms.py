"""The ops that the device overrides, under tracing, scripting and function transforms."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_matches
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = pytest.mark.filterwarnings("ignore")


class First(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x * 2, x, is_causal=True)


LAYERS = {
    "conv": (lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)), (2, 2, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose1d(2, 4, 2, 2, groups=2), (2, 2, 4)),
    "lstm": (lambda: First(nn.LSTM(3, 2, bidirectional=True)), (2, 2, 3)),
    "gru": (lambda: First(nn.GRU(3, 2)), (2, 2, 3)),
    "rnn": (lambda: First(nn.RNN(3, 2)), (2, 2, 3)),
    "lstm cell": (lambda: First(nn.LSTMCell(3, 2)), (2, 3)),
    "gru cell": (lambda: nn.GRUCell(3, 2, bias=False), (2, 3)),
    "attention": (Attention, (1, 2, 3, 4)),
}


def with_gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y.square().sum(), x)


def forward_mode(layer, x, other):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, other))))


TRANSFORMS = {
    "trace": lambda layer, x, other: with_gradient(torch.jit.trace(layer, x), other),
    "script": lambda layer, x, _: with_gradient(torch.jit.script(layer), x),
    "make_fx": lambda layer, x, other: make_fx(layer)(x)(other),
    "forward mode": forward_mode,
    "jvp": lambda layer, x, other: torch.func.jvp(layer, (x,), (other,)),
    "grad": lambda layer, x, _: torch.func.grad(lambda t: layer(t).square().sum())(x),
    "jacfwd": lambda layer, x, _: torch.func.jacfwd(layer)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", LAYERS)
def test_like_the_cpu(name, transform):
    make, shape = LAYERS[name]
    layer, inputs = make().eval(), (torch.randn(shape), torch.randn(shape))
    actual = TRANSFORMS[transform](copy.deepcopy(layer).to(DEVICE), *(x.to(DEVICE) for x in inputs))
    # The CPU's own fused kernels have no forward mode.
    math = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
    with torch.backends.mkldnn.flags(enabled=False), math:
        assert_matches(actual, TRANSFORMS[transform](layer, *inputs))


@pytest.mark.parametrize("name", ["lstm cell", "gru cell"])
def test_a_cell_with_symbolic_sizes(name):
    make, shape = LAYERS[name]
    layer, x = make(), torch.randn(5, shape[1])
    expected = layer(x)
    weights = layer.to(DEVICE).state_dict()
    trace = make_fx(lambda weights, x: functional_call(layer, weights, x), tracing_mode="symbolic")
    assert_matches(trace(weights, x[:4].to(DEVICE))(weights, x.to(DEVICE)), expected)


def test_a_trace_from_the_cpu_runs_on_the_device():
    layer, x = nn.Conv2d(2, 3, 2), torch.randn(1, 2, 4, 4)
    expected = layer(x)
    assert_matches(torch.jit.trace(layer, torch.ones_like(x)).to(DEVICE)(x.to(DEVICE)), expected)


@pytest.mark.parametrize("dim", [0, -1])
def test_glu_in_forward_mode_and_over_its_gradient(dim):
    def derivatives(x, step):
        gradient = torch.func.grad(lambda x: F.glu(x, dim).square().sum())
        return [torch.func.jvp(f, (x,), (step,)) for f in (lambda x: F.glu(x, dim), gradient)]

    inputs = torch.randn(2, 4, 6)
    assert_matches(derivatives(*inputs.to(DEVICE)), derivatives(*inputs))
