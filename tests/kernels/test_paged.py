"""torch.tpu.paged_attention, against PyTorch's attention on each sequence."""

import random
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_matches, count, program_text

import torch_tpu


def ragged_batch(seed, tokens=90, heads=4, key_heads=2, width=128, page=16, dtype=torch.float32):
    """Its shapes are the same for every seed. All that no sequence owns is NaN, or no page."""
    rng, sequences, most_pages = random.Random(seed), 6, 600 // page
    torch.manual_seed(seed)
    counts = [rng.choice([0, 1, 1, 3, rng.randint(1, tokens)]) for _ in range(sequences)]
    starts = [min(end, tokens) for end in accumulate(counts, initial=0)]
    counts = torch.tensor(starts).diff().tolist()
    lengths = [rng.choice([n, rng.randint(n, most_pages * page)]) for n in counts]
    pages = torch.full((sequences * most_pages, page, 2 * key_heads, width), torch.nan)
    table = torch.randperm(len(pages)).view(sequences, most_pages)
    for row, length in zip(table, lengths, strict=True):
        places = torch.arange(length)
        pages[row[places // page], places % page] = torch.randn(length, 2 * key_heads, width)
        row[-(-length // page) :] = -1
    query = torch.randn(tokens, heads, width)
    return query.to(dtype), pages.to(dtype), torch.tensor(lengths), table, torch.tensor(starts)


def expected(query, pages, lengths, table, starts, **options):
    output = torch.zeros(query.shape)
    for i, length in enumerate(lengths.tolist()):
        rows = slice(starts[i], starts[i + 1])
        q, both = query[rows].float(), pages[table[i]].flatten(0, 1)[:length].float()
        k, v = both[:, ::2] * options.get("k_scale", 1), both[:, 1::2] * options.get("v_scale", 1)
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        behind = torch.arange(length - q.size(1), length)[:, None] - torch.arange(length)
        seen = (behind >= 0) & (behind < options.get("sliding_window", 2**31))
        scale = options.get("scale", q.size(2) ** -0.5)
        if cap := options.get("soft_cap"):
            scores = scale * q @ k.repeat_interleave(len(q) // len(k), 0).mT
            seen = (cap * (scores / cap).tanh() - scores).where(seen, -torch.inf)
        made = F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
        output[rows] = made.transpose(0, 1)
    return output


def attend(*batch, **options):
    return torch.tpu.paged_attention(*(x.to(DEVICE) for x in batch), **options)


@pytest.mark.usefixtures("kernel_expected")
@pytest.mark.parametrize(
    "options", [{}, {"sliding_window": 37, "soft_cap": 2.0, "scale": 0.3}], ids=["plain", "window"]
)
@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 12), marks=pytest.mark.full)], ids=["few", "more"]
)
def test_random_ragged_batches(options, seeds):
    for seed in seeds:
        batch = ragged_batch(seed)
        assert_matches(attend(*batch, **options), expected(*batch, **options), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "shape",
    [
        {"tokens": 5, "heads": 3, "key_heads": 3, "width": 20, "page": 1},
        {"tokens": 16, "heads": 6, "key_heads": 1, "width": 8, "page": 256},
        {"tokens": 300, "heads": 2, "key_heads": 1, "width": 8, "page": 7},
    ],
    ids=str,
)
def test_other_shapes(shape):
    for seed in range(6):
        batch = ragged_batch(seed, **shape)
        assert_matches(attend(*batch), expected(*batch))
    assert count("compiles") == 1


def test_changing_sizes_share_padded_programs():
    for tokens in range(40, 56):
        query, pages, lengths, table, starts = ragged_batch(tokens, tokens, width=8)
        kept = 3 + tokens % 4
        batch = query, pages, lengths[:kept], table[:kept], starts[: kept + 1]
        assert_matches(attend(*batch), expected(*batch))
    assert count("compiles") <= 6


@pytest.mark.usefixtures("kernel_expected")
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.int8, torch.float8_e4m3fn], ids=str)
def test_narrow_caches(stored):
    query, pages, *rest = ragged_batch(3, dtype=torch.bfloat16)
    scales = {} if stored == query.dtype else {"k_scale": 1 / 24, "v_scale": 1 / 16}
    batch = query, ((pages * 24).clamp(-127, 127) if scales else pages).to(stored), *rest
    actual, wanted = attend(*batch, **scales), expected(*batch, **scales)
    assert actual.dtype == torch.bfloat16
    assert_matches(actual.float(), wanted, atol=2**-7 * wanted.abs().max(), rtol=0)


@pytest.mark.usefixtures("kernel_expected")
def test_no_sequence_and_pages_that_a_window_has_left():
    query, pages, lengths, table, starts = ragged_batch(0)
    assert not attend(query, pages, lengths, table, starts * 0, sliding_window=37).any()
    pages, lengths, starts = pages.nan_to_num(), lengths * 0 + 200, torch.arange(7)
    table = table.clamp(min=0)
    wanted = expected(query, pages, lengths, table, starts, sliding_window=37)
    table[:, : (200 - 37) // 16] = -1
    assert_matches(attend(query, pages, lengths, table, starts, sliding_window=37), wanted)


@pytest.mark.parametrize(
    ("argument", "place", "value", "message"),
    [
        (2, 0, 1, "kv_lengths must count"),
        (2, 0, 2**32 + 5, "kv_lengths must count"),
        (3, (1, 1), 9, "out of range for a cache of 4 pages"),
        (3, (0, 0), -1, "out of range for a cache of 4 pages"),
        (4, 0, 1, "query_starts must begin with 0"),
        (4, 1, 4, "never fall"),
        (4, 2, 6, "stay within the queries"),
    ],
)
def test_bad_sequences(argument, place, value, message):
    batch = [torch.randn(5, 2, 8), torch.randn(4, 4, 2, 8), torch.tensor([3, 6])]
    batch += [torch.tensor([[2, 77], [0, 1]]), torch.tensor([0, 2, 3])]
    attend(*batch).cpu()
    batch[argument][place] = value
    with pytest.raises(RuntimeError, match=message):
        attend(*batch).cpu()


def test_bad_arguments():
    query, pages, lengths, table, starts = batch = ragged_batch(0, width=8)
    for wrong, message in [
        ((query[:, :3], *batch[1:]), "expected queries of"),
        ((query, pages.half(), *batch[2:]), "pages of their dtype"),
        ((query, pages, lengths, table, starts[1:]), "query_starts of"),
        ((query, pages, lengths.float(), table, starts), "dtype Int or Long"),
        ((query.clone().requires_grad_(), *batch[1:]), "no gradient"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            attend(*wrong)
    with pytest.raises(RuntimeError, match="sliding_window must be positive"):
        attend(*batch, sliding_window=0)
    with pytest.raises(ValueError, match="on one tpu device"):
        torch.tpu.paged_attention(*batch)


def decoding_step(stack, rest):
    slots = torch.tensor([5, 40, 77]).to(DEVICE)

    def step(query):
        for pages in stack:
            pages.flatten(0, 1).index_copy_(0, slots, query[:3])
            query = torch.tpu.paged_attention(query, pages, *rest)
        return query

    return step


@pytest.mark.parametrize("compiled", [False, True])
def test_a_stacked_cache(compiled):
    query, pages, *rest = ragged_batch(1, width=8)
    stack = torch.stack([pages, pages * 2, -pages])
    ours = stack.to(DEVICE)
    step = decoding_step(ours, [x.to(DEVICE) for x in rest])
    actual = (torch.compile(step) if compiled else step)(query.to(DEVICE))
    for layer in stack:
        layer.flatten(0, 1)[[5, 40, 77]] = query[:3]
        query = expected(query, layer, *rest)
    assert_matches((actual, ours), (query, stack))


@pytest.mark.usefixtures("no_libtpu")
def test_the_kernel_reads_a_stack_in_place_and_is_priced_by_its_lengths():
    query, pages, *rest = (x.to(DEVICE) for x in ragged_batch(1, dtype=torch.bfloat16))
    stack = pages.new_zeros(4, 4096, *pages.shape[1:])
    torch.tpu.synchronize()
    step = decoding_step(stack, rest)
    assert "tpu_custom_call" in program_text(lambda: step(query))
    resident = count("buffer_bytes")
    short, long = (
        torch_tpu.estimate(lambda: step(query), "v6e", sequences=[(1, keys)] * 6)
        for keys in (500, 1200)
    )
    assert long.peak_bytes < resident + 0.02 * stack.nbytes
    block = 37 * pages[0].nbytes  # all of a row of the table
    assert long.bytes_accessed - short.bytes_accessed == pytest.approx(4 * 6 * 2 * block)
