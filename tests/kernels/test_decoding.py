"""Attention of a few queries over a cache that is partly empty."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_like_cpu, assert_matches, count

import torch_tpu

KEYS = 700  # no multiple of a block
LEAST = torch.finfo().min


def inputs(device, queries=1, dtype=torch.float32):
    sizes = [(4, 8, queries, 64), (4, 4, KEYS, 64), (4, 4, KEYS, 32)]
    return [torch.randn(size).to(device, dtype) for size in sizes]


def between(firsts, ends):
    places = torch.arange(KEYS)
    seen = (places >= torch.tensor(firsts)[:, None]) & (places < torch.tensor(ends)[:, None])
    return seen[:, None, None]


def attend(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


RANGES = [
    ([0, 0, 0, 0], [1, 63, 64, 65]),
    ([0, 0, 0, 0], [KEYS, 5, 650, 0]),
    ([300, 320, 690, 699], [301, 400, 700, 700]),
    ([0, 0, 0, 0], [0, 0, 0, 0]),
]


@pytest.mark.parametrize("hidden", [None, -torch.inf, LEAST], ids=["bool", "infinity", "least"])
@pytest.mark.parametrize("queries", [1, 3])
def test_masks(hidden, queries):
    for firsts, ends in RANGES:
        mask = between(firsts, ends) & (torch.rand(4, 1, queries, KEYS) < 0.9)
        if hidden is not None:
            mask = torch.randn(mask.shape).where(mask, hidden)
        assert_like_cpu(lambda device, m=mask: attend(*inputs(device, queries), m.to(device)))
    assert count("compiles") <= 1


def test_gradients_and_bfloat16():
    def program(device, dtype):
        given = [x.requires_grad_() for x in inputs(device, 2, dtype)]
        output = attend(*given, between(*RANGES[2]).to(device))
        return output, torch.autograd.grad(output.square().sum(), given)

    assert_like_cpu(lambda device: program(device, torch.float32))
    assert_like_cpu(lambda device: program(device, torch.bfloat16)[0], atol=2**-6, rtol=2**-7)


@pytest.mark.parametrize("layout", ["plain", "stacked", "repeated"])
def test_what_lies_beyond_the_live_blocks_is_not_read(layout):
    query, key, value = inputs("cpu")
    mask = between([130, 128, 140, 150], [190, 200, 256, 151])
    wanted = attend(query, key, value[..., :1].expand(key.shape), mask)
    stack = torch.stack([key, value[..., :1].expand(key.shape)]).transpose(2, 3).contiguous()
    stack[:, :, :128] = stack[:, :, 256:] = torch.nan
    held = [x.to(DEVICE) for x in stack] if layout == "plain" else stack.to(DEVICE)
    cache = [x.transpose(1, 2) for x in held]
    if layout == "repeated":
        cache = [x.repeat_interleave(2, 1) for x in cache]
    assert_matches(attend(query.to(DEVICE), *cache, mask.to(DEVICE)), wanted)


def test_changing_sizes():
    for keys in range(400, 460, 5):

        def program(device, keys=keys):
            query, key, value = inputs("cpu")
            given = query, key[:, :, :keys], value[:, :, :keys], torch.rand(4, 1, 1, keys) < 0.5
            return attend(*(x.contiguous().to(device) for x in given))

        assert_like_cpu(program)
    assert count("compiles") <= 4


@pytest.mark.usefixtures("no_libtpu")
def test_an_estimate_takes_the_cache_to_be_full():
    query = torch.empty(32, 32, 1, 128, dtype=torch.bfloat16, device=DEVICE)
    cache = torch.zeros(2, 32, 8, 2048, 128, dtype=torch.bfloat16, device=DEVICE)
    mask = torch.ones(1, 2048, dtype=torch.bool).to(DEVICE)
    torch.tpu.synchronize()
    resident = count("buffer_bytes")
    found = torch_tpu.estimate(lambda: attend(query, *cache, mask), "v6e")
    assert cache.nbytes < found.bytes_accessed < 1.2 * cache.nbytes
    assert found.peak_bytes < resident + cache[0, :, :, :1024].nbytes
