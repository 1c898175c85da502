"""flex_attention and varlen_attn, against attention that is written out on the CPU."""

import itertools
import re

import pytest
import torch
from support import DEVICE, assert_like_cpu, assert_matches, count, program_text
from torch.nn.attention import varlen
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

import torch_tpu

CLOSE = {"atol": 5e-5, "rtol": 1e-4}
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def written_out(q, k, v, score_mod=None, mask_mod=None, scale=None):
    """Also gives the logarithms of the softmax's denominators."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.size(3) ** -0.5)
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *indices) if score_mod else scores
    scores = scores.where(mask_mod(*indices), -torch.inf) if mask_mod else scores
    return torch._safe_softmax(scores, -1) @ v, scores.logsumexp(-1)


def operands(device, queries, keys, batch=2, heads=(2, 1), width=64):
    shapes = (heads[0], queries), (heads[1], keys), (heads[1], keys)
    return [torch.randn(batch, *each, width).to(device).requires_grad_() for each in shapes]


def flex(q, k, v, score_mod, mask_mod, compiled):
    if q.is_cpu:
        return written_out(q, k, v, score_mod, mask_mod)
    mask = mask_mod and create_block_mask(mask_mod, len(q), None, q.size(2), k.size(2), q.device)
    run = torch.compile(flex_attention, fullgraph=True) if compiled else flex_attention
    output, aux = run(q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
    return output, aux.lse


def with_gradients(outputs, inputs):
    return outputs, torch.autograd.grad(
        outputs, inputs, [torch.randn(y.shape).to(y) for y in outputs]
    )


def window(b, h, q, k):
    return (q >= k) & (q - k < 200)


def soft_cap(score, *_):
    return 2.0 * torch.tanh(score / 2.0)


def packed(device):
    ids = torch.tensor([[0] * 100 + [1] * 500, [0] * 333 + [1] * 267]).to(device)
    return lambda b, h, q, k: (ids[b, q] == ids[b, k]) & (k <= q)


@pytest.mark.parametrize(
    ("case", "compiled"),
    [("plain", True), ("window", False), ("packed", True), ("capped", False), ("capped", True)],
)
def test_what_the_kernel_can_express(kernel_expected, case, compiled):
    def program(device):
        inputs = operands(device, 600, 600)
        mask_mod = {"plain": None, "packed": packed(device)}.get(case, window)
        score_mod = soft_cap if case == "capped" else None
        return with_gradients(flex(*inputs, score_mod, mask_mod, compiled), inputs)

    assert_like_cpu(program, **CLOSE)


SCORE_MODS = {
    "ALiBi": lambda slopes, table: lambda s, b, h, q, k: s + slopes[h] * (k - q) / 500,
    "a table": lambda slopes, table: lambda s, b, h, q, k: s * table[(q - k).abs() % 7],
    "not a cap": lambda slopes, table: lambda s, b, h, q, k: 3.0 * torch.tanh(s / 2.0),
    "NaN where masked": lambda slopes, table: lambda s, b, h, q, k: s * (q - k + 1.0).log(),
    "no score": lambda slopes, table: lambda s, b, h, q, k: s * 0 + k / 100,
}


@pytest.mark.parametrize("name", SCORE_MODS)
@pytest.mark.parametrize(("tokens", "compiled"), [(40, False), (40, True), (2100, False)])
def test_score_mods(name, tokens, compiled):
    def program(device):
        inputs = operands(device, tokens, tokens, batch=1, width=8)
        score_mod = SCORE_MODS[name](torch.rand(2).to(device), torch.rand(7).to(device))
        if name == "NaN where masked" and device == "cpu":
            score_mod = lambda s, b, h, q, k: s * (q - k + 1.0).clamp(min=1).log()  # noqa: E731
        return with_gradients(flex(*inputs, score_mod, window, compiled), inputs)

    assert_like_cpu(program, **CLOSE)


@pytest.mark.parametrize("compiled", [False, True])
def test_captured_tensors_get_gradients(compiled):
    def program(device):
        inputs = operands(device, 30, 50, width=8)
        slopes, table = (torch.rand(n).to(device).requires_grad_() for n in (2, 7))

        def score_mod(s, b, h, q, k):
            return s * slopes[h] + table[(q - k).abs() % 7]

        return with_gradients(flex(*inputs, score_mod, window, compiled), [*inputs, slopes, table])

    assert_like_cpu(program, **CLOSE)


def test_the_gradient_of_bfloat16_normalizers():
    inputs = [x.detach().bfloat16().requires_grad_() for x in operands(DEVICE, 20, 20)]
    _, aux = flex_attention(*inputs, enable_gqa=True, return_aux=AuxRequest(lse=True))
    exact = [x.detach().cpu().float().requires_grad_() for x in inputs]
    found = torch.autograd.grad(aux.lse.sum(), inputs[:2])
    expected = torch.autograd.grad(written_out(*exact)[1].sum(), exact[:2])
    assert_matches([x.float() for x in found], expected, atol=5e-3, rtol=1e-2)


def test_the_statistics_of_queries_that_see_nothing():
    def mask_mod(b, h, q, k):
        return k < q - 5

    q, k, v = (x.detach() for x in operands("cpu", 20, 20, heads=(1, 1), width=4))
    mask = create_block_mask(mask_mod, 2, None, 20, 20, DEVICE)
    moved = (x.to(DEVICE) for x in (q, k[:1], v[:1]))  # one sequence of keys serves the batch
    output, aux = flex_attention(*moved, None, mask, return_aux=AuxRequest(True, True))
    largest = (q @ k[:1].mT / 2).where(torch.ones(20, 20).tril(-6).bool(), -torch.inf).amax(-1)
    expected = *written_out(q, k[:1], v[:1], mask_mod=mask_mod), largest
    assert_matches((output, *aux), expected, **CLOSE)


@pytest.mark.parametrize("size", [16, 256])
def test_compiled_code_sees_only_the_blocks_that_are_listed(size):
    def mask_mod(b, h, q, k):
        return (q + k) % 2 == 0

    def as_listed(b, h, q, k):
        return (q // size == k // size) & mask_mod(b, h, q, k) | (q // size == 2) & (k < size)

    def on_device(*rows):
        return torch.tensor([[rows]], dtype=torch.int32).to(DEVICE)

    partial = on_device(1, 1, 1), on_device([0, 0, 0], [1, 0, 0], [2, 0, 0])
    full = on_device(0, 0, 1), on_device(*[[0, 0, 0]] * 3)
    mask = BlockMask.from_kv_blocks(*partial, *full, size, mask_mod)
    inputs = [x.detach() for x in operands("cpu", 3 * size, 3 * size, 1, (1, 1), 8)]
    moved = [x.to(DEVICE) for x in inputs]
    for run, seen in [(flex_attention, mask_mod), (torch.compile(flex_attention), as_listed)]:
        expected = written_out(*inputs, mask_mod=seen)[0]
        assert_matches(run(*moved, block_mask=mask), expected, **CLOSE)


def test_a_block_mask_is_read_once():
    inputs = operands(DEVICE, 512, 512, 1, (1, 1), 8)
    mask = create_block_mask(window, None, None, 512, 512, DEVICE)
    compiled = torch.compile(flex_attention)
    for _ in range(3):
        compiled(*inputs, block_mask=mask).sum().backward()
    assert count("host_syncs") == 1


def test_export():
    class Attend(torch.nn.Module):
        def forward(self, x):
            return flex_attention(x, x, x, soft_cap)

    x = torch.randn(1, 2, 20, 8)
    program = torch_tpu.export(Attend(), (x.to(DEVICE),))
    assert_matches(program(x.to(DEVICE)), written_out(x, x, x, soft_cap)[0], **CLOSE)


def test_autocast():
    inputs = operands(DEVICE, 20, 20, heads=(1, 1), width=8)
    with torch.autocast("tpu"):
        output = flex_attention(*inputs)
    output.sum().backward()
    assert (output.dtype, inputs[0].grad.dtype) == (torch.bfloat16, torch.float32)
    assert_matches(output.float(), written_out(*(x.cpu() for x in inputs))[0], atol=3e-2, rtol=0)


def test_a_score_mod_holds_no_array_of_all_scores():
    inputs = operands(DEVICE, 4096, 4096, heads=(2, 2))
    score_mod = SCORE_MODS["ALiBi"](torch.ones(2, device=DEVICE), None)
    mask = create_block_mask(window, None, None, 4096, 4096, DEVICE)
    text = program_text(lambda: flex_attention(*inputs, score_mod, mask).sum().backward())
    assert "dot_general" in text
    assert not re.search(r"4096x(1x)*4096x", text)


def each_sequence(q, k, v, query_starts, key_ranges, before, after):
    outputs = []
    for start, end, (first, last) in zip(query_starts, query_starts[1:], key_ranges, strict=False):
        shift = (last - first) - (end - start)

        def mask_mod(b, h, q, k, shift=shift):
            return (k >= q + shift - before % 9999) & (k <= q + shift + after % 9999)

        parts = (x.transpose(0, 1)[None] for x in (q[start:end], k[first:last], v[first:last]))
        outputs.append(written_out(*parts, mask_mod=mask_mod)[0][0].transpose(0, 1))
    return torch.cat(outputs)


def varlen_program(query_starts, key_starts, sides, compiled=False):
    def program(device):
        lengths = query_starts[-1], key_starts[-1], key_starts[-1]
        inputs = [torch.randn(n, 2, 64).to(device).requires_grad_() for n in lengths]
        if device == "cpu":
            ranges = list(itertools.pairwise(key_starts))
            return with_gradients([each_sequence(*inputs, query_starts, ranges, *sides)], inputs)
        cu_q = torch.tensor(query_starts, dtype=torch.int32).to(device)
        cu_k = cu_q if key_starts is query_starts else torch.tensor(key_starts).to(cu_q)
        longest = (int(torch.tensor(each).diff().max()) for each in (query_starts, key_starts))
        run = torch.compile(varlen.varlen_attn) if compiled else varlen.varlen_attn
        return with_gradients([run(*inputs, cu_q, cu_k, *longest, window_size=sides)], inputs)

    return program


@pytest.mark.parametrize(
    ("sides", "compiled"), [((-1, -1), False), ((-1, 0), True), ((20, 5), False)]
)
def test_packed_sequences(kernel_expected, sides, compiled):
    starts = [0, 256, 256, 257, 500, 700]
    assert_like_cpu(varlen_program(starts, starts, sides, compiled), **CLOSE)


@pytest.mark.parametrize("sides", [(-1, -1), (-1, 0), (3, 1)])
def test_queries_and_keys_that_are_packed_differently(sides):
    assert_like_cpu(varlen_program([0, 5, 6, 20], [0, 9, 20, 30], sides), **CLOSE)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="varlen_attn has no paged cache yet")
def test_a_paged_cache():
    q, pages = torch.randn(5, 4, 8), torch.randn(2, 6, 4, 2, 8)
    table, used = torch.tensor([[3, 0, -1], [5, 1, 2]]).int(), torch.tensor([6, 11]).int()
    k, v = pages[:, table].flatten(1, 3)
    expected = each_sequence(q, k, v, [0, 2, 5], [(0, 6), (12, 23)], -1, 0)
    moved = [x.to(DEVICE) for x in (q, *pages, torch.tensor([0, 2, 5]).int())]
    options = {"seqused_k": used.to(DEVICE), "block_table": table.to(DEVICE), "enable_gqa": True}
    out = torch.empty_like(moved[0])
    varlen.varlen_attn_out(out, *moved, None, 3, 11, window_size=(-1, 0), **options)
    assert_matches(out, expected, **CLOSE)


def test_bad_offsets_are_named():
    x, starts = torch.zeros(4, 1, 8, device=DEVICE), torch.tensor([0, 4]).to(DEVICE)
    with pytest.raises(ValueError, match="cu_seq_k must have the shape"):
        varlen.varlen_attn(x, x, x, starts, starts[:1], 4, 4)
