"""Jagged nested tensors. `make conformance` has the samples of their ops."""

import io

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_like_cpu, assert_matches, count

LENGTHS, OTHERS = (2, 5, 1, 3), (4, 1, 2, 6)


def sequences(lengths, *sizes):
    return [torch.randn(length, *sizes, requires_grad=True) for length in lengths]


def jagged(parts, like=None):
    values = torch.cat(parts).to(DEVICE)
    offsets = torch.tensor([0, *map(len, parts)]).cumsum(0).to(DEVICE)
    return torch.nested.nested_tensor_from_jagged(
        values, offsets if like is None else like.offsets()
    )


def assert_attends(output, operands, **options):
    """As each sequence does alone on the CPU, with its gradients."""
    each = zip(*operands, strict=True)
    expected = torch.cat(
        [
            F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in one), **options).transpose(
                0, 1
            )
            for one in each
        ]
    )
    leaves, weights = [x for parts in operands for x in parts], torch.randn(expected.shape)
    results = [(y, torch.autograd.grad(y, leaves, weights)) for y in (output.cpu(), expected)]
    assert_matches(*results)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("keys", "heads", "width"), [(LENGTHS, 4, 8), (LENGTHS, 2, 6), (OTHERS, 4, 8), (OTHERS, 2, 6)]
)
def test_attention(keys, heads, width, is_causal):
    operands = sequences(LENGTHS, 4, 8), sequences(keys, heads, 8), sequences(keys, heads, width)
    query = jagged(operands[0])
    key = jagged(operands[1], query if keys == LENGTHS else None)
    options = {"is_causal": is_causal, "scale": 0.3, "enable_gqa": heads < 4}
    given = (x.transpose(1, 2) for x in (query, key, jagged(operands[2], key)))
    output = F.scaled_dot_product_attention(*given, **options).transpose(1, 2)
    assert output.size(1) == query.size(1)
    assert_attends(output.values(), operands, **options)


def test_attention_with_holes():
    parts = sequences(LENGTHS, 2, 8)
    padded = torch.nn.utils.rnn.pad_sequence(parts, True, torch.nan).to(DEVICE)
    x = torch.nested.narrow(padded, 1, 0, torch.tensor(LENGTHS).to(DEVICE), torch.jagged)
    output = F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).transpose(1, 2)
    assert_attends(torch.cat(output.unbind()), [parts] * 3)


def test_dropout_keeps_the_mean_and_stays_within_a_sequence():
    x = jagged([torch.full((60, 4, 8), level) for level in (1.0, 100.0)]).transpose(1, 2)
    output = F.scaled_dot_product_attention(x * 0, x * 0, x, dropout_p=0.5).transpose(1, 2)
    for part, level in zip(output.unbind(), (1, 100), strict=True):
        assert part.mean().item() == pytest.approx(level, rel=0.05)
        assert 0.05 < part.std().item() / level < 0.3


def test_self_attention_is_neither_padded_nor_read():
    x = torch.nested.nested_tensor([torch.randn(n, 2, 8) for n in LENGTHS], layout=torch.jagged)
    x = x.to(DEVICE).transpose(1, 2).requires_grad_()
    with (
        torch.autocast("tpu"),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        output = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    output.values().sum().backward()
    assert (output.dtype, count("host_syncs")) == (torch.bfloat16, 0)
    assert "aten::_flash_attention_forward" in {event.name for event in profile.events()}


def test_compiled_attention():
    def attend(x):
        x = x.transpose(1, 2)
        return F.scaled_dot_product_attention(x, x, x).transpose(1, 2).values()

    parts = sequences(LENGTHS, 2, 8)
    x = torch.nested.as_nested_tensor([part.to(DEVICE) for part in parts], layout=torch.jagged)
    assert_attends(torch.compile(attend)(x), [parts] * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8, torch.bool])
def test_padding_and_reducing(dtype):
    def program(device):
        parts = [(9 * torch.rand(n, 3)).to(dtype) for n in (2, 0, 4)]
        x = torch.nested.nested_tensor(parts, layout=torch.jagged, device=device)
        return x.to_padded_tensor(1), x.to_padded_tensor(0, (3, 3, 3)), x.amin(1), x.amax(1)

    assert_like_cpu(program)


def test_ops_along_the_ragged_axis():
    def program(device):
        parts = sequences(LENGTHS, 3)
        x = torch.nested.as_nested_tensor(parts, layout=torch.jagged, device=device)
        shift = torch.randn(4, 1, 3).to(device)
        results = [x.softmax(1), F.layer_norm(x, x.shape[2:]), x + shift]
        results = [*(y.values() for y in results), x.mean(1)]
        return results, torch.autograd.grad(results[2].sin().sum(), parts)

    assert_like_cpu(program)


def test_saving():
    x = jagged([part.detach() for part in sequences(LENGTHS, 3)])
    torch.save(x, file := io.BytesIO())
    back = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert back.device == x.device
    assert_matches(back.unbind(), x.unbind())
