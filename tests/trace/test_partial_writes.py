"""A write to a few elements of a view costs those elements."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_like_cpu, assert_matches, count

import torch_tpu

VIEWS = {
    "layer": lambda x: x[1],
    "keys": lambda x: x[2, 1],
    "some": lambda x: x[1, :, 1:3],
    "inner": lambda x: x[:, 0, :, 2:7],
    "transposed": lambda x: x[2].transpose(1, 2),
    "merged": lambda x: x[1].flatten(0, 2),
    "rows": lambda x: x[2, 1, 1:].flatten(0, 1),
    "split": lambda x: x[0].unflatten(2, (2, 4)),
    "flat": lambda x: x.view(-1)[100:400].view(5, 6, 10),
    "stepped": lambda x: x[1, :, ::2],
    "single": lambda x: x[1:2, :1],
}


def write(view, kind, axis):
    length, device = view.size(axis), view.device
    places = torch.randperm(length)[: 1 if kind == "one" else max(length // 2, 1)].to(device)
    source = torch.randn(view.narrow(axis, 0, len(places)).shape).to(device)
    before = (slice(None),) * axis
    if kind in ("one", "copy"):
        view.index_copy_(axis, places, source)
    elif kind == "add":
        view.index_add_(axis, places * 0, source)
    elif kind == "put":
        view[(*before, places - length)] = source
    elif kind == "pairs":
        last = torch.randint(view.size(-1), places.shape).to(device)
        view[(*before, places, ..., last)[: view.dim() + 1 if axis < view.dim() - 1 else -2]] = 7.0
    else:
        spread = places.view([-1 if i == axis else 1 for i in range(view.dim())])
        view.scatter_(axis, spread.expand(source.shape), source)


@pytest.mark.parametrize("name", VIEWS)
def test_values(name):
    def program(device):
        stacks = []
        for kind in ("one", "copy", "add", "put", "pairs", "scatter"):
            for axis in range(VIEWS[name](torch.empty(3, 2, 4, 8, 5)).dim()):
                stacks.append(torch.randn(3, 2, 4, 8, 5).to(device))
                write(VIEWS[name](stacks[-1]), kind, axis)
        return stacks

    assert_like_cpu(program)


def test_equal_and_unequal_offsets_are_told_apart():
    def step(stack, places, source, i, k):
        stack[i] = stack[k].index_copy(1, places, source)

    compiled = torch.compile(step, dynamic=False)
    for i, k in [(1, 1), (1, 2), (0, 0), (2, 0)]:
        given = torch.randn(3, 4, 6), torch.tensor([4, 1]), torch.randn(4, 2)
        for way in (step, compiled):
            ours, theirs = [x.to(DEVICE) for x in given], [x.clone() for x in given]
            way(*ours, i, k)
            step(*theirs, i, k)
            assert_matches(ours, theirs)


@pytest.mark.parametrize("places", [[6], [-1], [0, 6], [0, 2**32]], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_bad_index_changes_no_layer(places, compiled):
    def step(stack, places):
        for layer in stack:
            layer.index_copy_(0, places, layer.new_ones(len(places), 4))

    before = torch.randn(3, 6, 4)
    stack = before.to(DEVICE)
    (torch.compile(step) if compiled else step)(stack, torch.tensor(places).to(DEVICE))
    with pytest.raises(IndexError):
        stack.cpu()
    assert_matches(stack, before)


def decoder(layout, device, layers=6, capacity=4096, heads=8):
    """A step of one token, and its cache."""
    shape = (layers, 2, 2, heads, capacity, 64)
    if layout == "empty":
        cache = torch.empty(shape, device=device)
        for layer in cache:
            layer.zero_()
    else:
        cache = torch.zeros(shape, device=device)
    held = [[x.clone() for x in both] for both in cache] if layout == "list" else cache
    table = torch.randn(9, heads * 64).to(device)
    weights = [(torch.randn(3 * heads * 64, heads * 64) / 16).to(device) for _ in range(layers)]
    gains = [[torch.ones(heads * 64).to(device) for _ in range(8)] for _ in range(layers)]
    rows = torch.arange(2).to(device)

    def step(tokens, position, number):
        x = table[tokens]
        mask = torch.arange(capacity, device=device) <= position
        for i, weight in enumerate(weights):
            for gain in gains[i]:  # a Llama's layer has nine weights
                x = x * gain
            q, *new = F.linear(x, weight).view(2, 3, heads, 1, 64).unbind(1)
            for k in (0, 1):
                if layout == "slices":
                    held[i][k][:, :, number : number + 1] = new[k]
                elif layout == "rows":
                    held[i][k][rows, :, position.expand(2)] = new[k][:, :, 0]
                else:
                    held[i][k].index_copy_(2, position % capacity, new[k])
            x = F.scaled_dot_product_attention(q, held[i][0], held[i][1], mask[None]).flatten(1)
        return x

    return step, cache


LAYOUTS = ["list", "stacked", "empty", "slices", "rows"]


@pytest.mark.usefixtures("no_libtpu")
@pytest.mark.parametrize(
    ("layout", "compiled"), [*((x, False) for x in LAYOUTS), ("list", True), ("stacked", True)]
)
def test_a_token_copies_no_layer_of_the_cache(layout, compiled):
    step, cache = decoder(layout, DEVICE, layers=3)
    step = torch.compile(step) if compiled else step
    tokens, position = torch.tensor([1, 2]).to(DEVICE), torch.tensor([5]).to(DEVICE)
    torch.tpu.synchronize()
    resident = count("buffer_bytes")
    found = torch_tpu.estimate(lambda: step(tokens, position, 5), "v6e")
    weights, half_a_layer = 3 * 3 * 512 * 512 * 4, cache[0, 0].nbytes // 2
    assert found.bytes_accessed < cache.nbytes + weights + half_a_layer
    assert found.peak_bytes < resident + half_a_layer


@pytest.mark.parametrize("layout", LAYOUTS)
def test_decoding_is_one_launch_a_token(layout):
    def program(device):
        step, _ = decoder(layout, device, layers=24, capacity=8, heads=1)
        rng, outputs = random.Random(0), []
        for number in range(4):
            given = torch.tensor(rng.sample(range(9), 2)), torch.tensor([number])
            torch.tpu.synchronize()
            torch.tpu.reset_stats()
            outputs.append(step(*(x.to(device) for x in given), number).cpu())
        return outputs

    assert_like_cpu(program)
    assert (count("launches"), count("compiles")) == (1, 0)
