"""Recurrent layers, which are loops with gradients of their own."""

import functools

import pytest
import torch
from support import assert_like_cpu
from torch import nn
from torch.utils._pytree import tree_leaves

LAYERS = {
    "lstm": nn.LSTM,
    "projected lstm": functools.partial(nn.LSTM, proj_size=2),
    "gru": nn.GRU,
    "gru without biases": functools.partial(nn.GRU, bias=False),
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu"),
}


def loss_of(layer, x, packed):
    given = nn.utils.rnn.pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False) if packed else x
    y, state = layer(given)
    results = [y.data if packed else y, *tree_leaves(state)]
    return results, sum(result.sin().sum() for result in results)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_two_layers_in_both_directions(name, packed):
    def program(device):
        layer = LAYERS[name](5, 6, 2, bidirectional=True).to(device)
        x = torch.randn(4, 3, 5).to(device).requires_grad_()
        results, loss = loss_of(layer, x, packed)
        return results, torch.autograd.grad(loss, [x, *layer.parameters()])

    assert_like_cpu(program)


@pytest.mark.parametrize("name", ["projected lstm", "gru", "tanh"])
def test_second_derivatives(name):
    def program(device):
        layer = LAYERS[name](5, 6).to(device, torch.float64)
        x = torch.randn(4, 3, 5).double().to(device).requires_grad_()
        operands = [x, *layer.parameters()]
        first = torch.autograd.grad(
            loss_of(layer, x, name == "gru")[1], operands, create_graph=True
        )
        return first, torch.autograd.grad(first[0].square().sum(), operands)

    assert_like_cpu(program)
