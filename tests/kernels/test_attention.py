"""scaled_dot_product_attention, in blocks and by the interpreted kernel, against the CPU's."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_like_cpu, assert_matches, count, on_strict, program_text
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import torch_tpu

CLOSE = {"atol": 3e-5, "rtol": 1e-4}
sdpa = F.scaled_dot_product_attention


def operands(device, queries, keys=None, batch=1, heads=(2, 2), widths=(64, 64), dtype=None):
    keys = keys or queries
    shapes = [(heads[0], queries, widths[0]), *((heads[1], keys, width) for width in widths)]
    return [torch.randn(batch, *each).to(device, dtype).requires_grad_() for each in shapes]


def with_gradients(attend, inputs):
    """In one program, as a training step is."""
    output = attend(*inputs)
    weights = torch.randn(output.shape).to(output)
    return output, torch.autograd.grad((output * weights).sum(), inputs)


def places(device, queries, keys):
    return torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)


@pytest.mark.parametrize("seed", range(5))
def test_random_shapes(kernel_expected, seed):
    pick = random.Random(seed)
    lengths = pick.randint(512, 1200), pick.randint(512, 1200)
    heads = pick.choice([(1, 1), (4, 2), (3, 1)])
    widths = [(64, 64), (72, 40), (128, 128), (192, 128), (256, 256)][seed]
    options = {"is_causal": seed % 2 == 0, "scale": pick.choice([None, 0.05]), "enable_gqa": True}
    assert_like_cpu(
        lambda device: with_gradients(
            lambda *x: sdpa(*x, **options), operands(device, *lengths, 1 + seed % 2, heads, widths)
        ),
        **CLOSE,
    )


def check_bfloat16(batch=1):
    def run(device, dtype):
        torch.manual_seed(0)
        inputs = [
            x.detach().to(dtype) for x in operands(device, 640, 640, batch, dtype=torch.bfloat16)
        ]
        output = sdpa(*(x.requires_grad_() for x in inputs), is_causal=True)
        weights = torch.randn(output.shape).bfloat16().to(output)
        return [x.float().cpu() for x in (output, *torch.autograd.grad(output, inputs, weights))]

    runs = run(DEVICE, torch.bfloat16), run("cpu", torch.bfloat16), run("cpu", torch.float32)
    for ours, cpus, exact in zip(*runs, strict=True):
        assert (ours - exact).norm() < 1.5 * (cpus - exact).norm()


def test_bfloat16_is_as_near_to_float32_as_on_the_cpu(kernel_expected):
    check_bfloat16()


def test_so_is_a_tpus_reference_for_many_scores():
    source = f"import runpy\nrunpy.run_path({__file__!r})['check_bfloat16'](batch=21)"
    on_strict(source, TORCH_TPU_KERNELS="off")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_gradients_of_weights_near_one(dtype):
    inputs = [torch.rand(64, tokens, 8).mul(18).sub(9).to(dtype) for tokens in (3, 6, 6, 3)]

    def gradients(*placement):
        *qkv, outer = (x.detach().to(*placement).requires_grad_() for x in inputs)
        return [x.cpu().double() for x in torch.autograd.grad(sdpa(*qkv), qkv, outer)]

    for ours, exact in zip(gradients(DEVICE), gradients(torch.float64), strict=True):
        error, size = (x.abs().amax((1, 2)) for x in (ours - exact, exact))
        assert (error < 2 * torch.finfo(dtype).eps * size + 1e-3).all()


def padding(device, keys):
    """The first sequence is padded on the left, and the second has a hole."""
    kept = torch.ones(2, 1, 1, keys, dtype=torch.bool)
    kept[0, ..., :150] = kept[1, ..., 300:420] = False
    return kept.to(device)


def documents(device, length):
    """Ids that differ only in their high bits, and of which one comes back."""
    ids = torch.tensor([[0, 2**32, 0, -1], [7, 7, 2**40, 3]])
    return ids.repeat_interleave(-(-length // 4), 1)[:, None, :length].to(device)


MASKS = {
    "padding": lambda q, k: padding(k.device, len(k)),
    "causal and padded": lambda q, k: (k <= q) & padding(k.device, len(k)),
    "a window": lambda q, k: (k <= q) & (k > q - 100),
    "both ways": lambda q, k: (q - k).abs() < 130,
    "from the bottom right": lambda q, k: ~(k > q + (len(k) - len(q))),
    "blind at first": lambda q, k: q - 200 >= k,
    "blind throughout": lambda q, k: k > q + 5000,
    "out of reach": lambda q, k: k - 2_000_000_000 <= q + 2_000_000_000,
    "padded queries": lambda q, k: (q < 400) & (k <= q),
    "packed": lambda q, k: (
        (k <= q)
        & (documents(k.device, len(q))[..., None] == documents(k.device, len(k))[:, :, None])
    ),
    "tril": lambda q, k: torch.ones(len(q), len(k), device=k.device).tril(3).bool(),
    "added": lambda q, k: torch.full((len(q), len(k)), -torch.inf, device=k.device).triu(1),
    "filled": lambda q, k: (
        torch.zeros(2, 1, len(q), len(k), device=k.device)
        .masked_fill(k > q, -torch.inf)
        .masked_fill(~padding(k.device, len(k)), -torch.inf)
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_that_are_understood(kernel_expected, name):
    def program(device):
        inputs = operands(device, 600, 700, batch=2, heads=(1, 1))
        return with_gradients(lambda *x: sdpa(*x, MASKS[name](*places(device, 600, 700))), inputs)

    assert_like_cpu(program, **CLOSE)


LOOKALIKES = {
    "a slope": lambda q, k: 2 * k <= q + 1,
    "either": lambda q, k: (k <= q) | (k < 10),
    "outside a window": lambda q, k: (q - k).abs() > 9,
    "other documents": lambda q, k: q // 100 != k // 100,
    "two equalities": lambda q, k: (q // 100 == k // 100) & (q % 2 == k % 2),
    "wrapped round": lambda q, k: k.int() + (2**31 - 300) <= q.int() + (2**31 - 300),
    "by head": lambda q, k: k <= q + 9 * torch.arange(2, device=k.device)[:, None, None],
    "a band and more": lambda q, k: (k <= q) & ((q + k) % 3 > 0),
    "finite": lambda q, k: torch.where(k <= q, 0.0, -1.0),
    "a boolean as a bias": lambda q, k: (k <= q).float(),
    "a sum of booleans": lambda q, k: ((k <= q).int() + (k < 9).int()) != 0,
    "ALiBi": lambda q, k: torch.where(k <= q, (k - q) / 50, -torch.inf),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_masks_that_only_look_like_them(choices, name):
    def program(device):
        mask = LOOKALIKES[name](*places(device, 512, 520))
        return with_gradients(lambda *x: sdpa(*x, mask), operands(device, 512, 520, widths=(8, 8)))

    assert_like_cpu(program, **CLOSE)
    assert all("takes no bias" in each for each in choices())


@pytest.mark.parametrize(("before", "after"), [(300, 0), (90, 400), (-50, 200)])
def test_a_window_that_slides(kernel_expected, before, after):
    def program(device):
        q, k = places(device, 2400, 2300)
        inputs = operands(device, 2400, 2300, heads=(2, 1))
        mask = (k >= q - before) & (k <= q + after)
        return with_gradients(lambda *x: sdpa(*x, mask, enable_gqa=True), inputs)

    assert_like_cpu(program, **CLOSE)


@pytest.mark.parametrize("rising", [True, False])
def test_positions_that_are_data(kernel_expected, rising):
    """If they do not rise, the program takes its other branch."""

    def program(device):
        positions = torch.arange(520) % 130
        positions[519] = positions[519 if rising else 518]
        positions, ids = positions.to(device), (torch.arange(520) // 130).to(device)
        mask = (positions <= positions[:, None]) & (ids == ids[:, None])
        return with_gradients(lambda *x: sdpa(*x, mask), operands(device, 520, heads=(1, 1)))

    assert_like_cpu(program, **CLOSE)


def test_a_masks_numbers_may_change_with_each_step(mode):
    def program(device, width):
        q, k = places(device, 512, 512)
        return sdpa(*operands(device, 512, widths=(8, 8)), (k <= q) & (k > q - width)).detach()

    def compiles_for(widths):
        torch.tpu.reset_stats()
        for width in widths:
            assert_like_cpu(lambda device, width=width: program(device, width), **CLOSE)
        return count("compiles")

    compiles_for([10, 20])
    assert compiles_for([10, 20]) == 0
    assert compiles_for(range(30, 40)) <= 5
    assert compiles_for(range(40, 50)) == 0


@pytest.mark.parametrize("masked", [False, True])
def test_sizes_that_change_share_a_kernel(mode, choices, masked):
    def program(device, batch, length):
        q, k = places(device, length, length)
        kept = (torch.arange(length) >= 40 * torch.arange(batch)[:, None]).to(device)
        mask = (k <= q) & kept[:, None, None] if masked else None
        inputs = operands(device, length, batch=batch, heads=(1, 1))
        return with_gradients(lambda *x: sdpa(*x, mask), inputs)

    for sizes in [(2, 520), (3, 530), (4, 560), (3, 545), (3, 555), (4, 541)]:
        assert_like_cpu(lambda device, sizes=sizes: program(device, *sizes), **CLOSE)
    assert count("padded_launches") >= 4
    assert (set(choices()) == {"yes"}) == (mode == "interpret")


@pytest.mark.parametrize("way", ["compiled", "checkpointed"])
def test_a_mask_is_followed_into_the_backward_pass(kernel_expected, way):
    def attend(q, k, v, mask):
        return sdpa(q * 2, k, v, mask).sin()

    def program(device):
        mask = MASKS["causal and padded"](*places(device, 512, 512))
        inputs = operands(device, 512, batch=2)
        if way == "checkpointed":
            return with_gradients(
                lambda *x: checkpoint(attend, *x, mask, use_reentrant=False), inputs
            )
        run = attend if device == "cpu" else torch.compile(attend, backend="tpu")
        return with_gradients(lambda *x: run(*x, mask), inputs)

    assert_like_cpu(program, **CLOSE)


def test_dropout_is_the_same_in_a_backward_pass_that_cannot_read_the_mask():
    def gradients(read_between):
        torch.manual_seed(0)
        inputs = operands(DEVICE, 1024, widths=(8, 8))
        q, k = places(DEVICE, 1024, 1024)
        loss = sdpa(*inputs, (k <= q) & (k > q - 100), dropout_p=0.5).square().sum()
        if read_between:
            loss.item()
        return [x.cpu() for x in torch.autograd.grad(loss, inputs)]

    assert_matches(gradients(True), gradients(False), **CLOSE)


@pytest.mark.parametrize("shape", [(2, 4, 9, 7), (4, 9, 7), (9, 7), (2, 1, 1, 7), (1, 4, 9, 1)])
def test_a_learnable_bias(shape):
    def program(device):
        inputs = [
            *operands(device, 9, 7, 2, (4, 2)),
            torch.randn(shape).to(device).requires_grad_(),
        ]
        return with_gradients(lambda *x: sdpa(*x, enable_gqa=True), inputs)

    assert_like_cpu(program, **CLOSE)


@pytest.mark.parametrize("rows", [1, 2200])
def test_a_learnable_bias_in_a_loop(rows):
    def program(device):
        bias = torch.randn(rows, 2100).to(device).requires_grad_()
        return with_gradients(sdpa, [*operands(device, 2200, 2100, widths=(8, 8)), bias])

    assert_like_cpu(program, **CLOSE)


@pytest.mark.parametrize(
    ("query", "key", "mask", "grouped"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((4,), (2,), (4,), True),
        ((2, 3, 4), (2, 3, 4), (2, 1, 1), False),
        ((2, 3, 4), (3, 2), (3, 4), True),
        ((2, 3), (1, 1), (2, 1), False),
        ((1, 1), (2, 3), (), False),
        ((3,), (2, 1), (1, 3), False),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_any_number_of_axes(choices, query, key, mask, grouped, compiled):
    def program(device):
        shapes = (*query, 5, 8), (*key, 6, 8), (*key, 6, 4), (*mask, 5, 6)
        inputs = [torch.randn(each).to(device).requires_grad_() for each in shapes]

        def attend(*x):
            return sdpa(*x, enable_gqa=grouped)

        torch.compiler.reset()
        fused = compiled and device != "cpu"
        return with_gradients(torch.compile(attend, backend="tpu") if fused else attend, inputs)

    assert_like_cpu(program, **CLOSE)
    assert choices()  # it has reached the fused op


@pytest.mark.parametrize("case", ["3-D", "causal groups", "a learnable bias", "blind"])
def test_a_second_derivative(case):
    def program(device):
        inputs = operands(
            device, 5, 6, heads=(4, 2 if case == "causal groups" else 4), widths=(8, 4)
        )
        inputs += [torch.randn(4, 1, 6).to(device).requires_grad_()] * (case == "a learnable bias")
        options = {
            "causal groups": {"is_causal": True, "enable_gqa": True},
            "blind": {"attn_mask": torch.ones(5, 6, dtype=torch.bool).tril(-2).to(device)},
        }.get(case, {})
        with sdpa_kernel(SDPBackend.MATH if device == "cpu" else SDPBackend.OVERRIDEABLE):
            output = sdpa(*(x[0] if case == "3-D" else x for x in inputs), **options)
        first = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    assert_like_cpu(program, atol=1e-3, rtol=1e-4)


def test_a_gradient_that_is_taped_drops_the_same_weights():
    inputs = operands(DEVICE, 5, 6, batch=2, heads=(4, 2))
    loss = sdpa(*inputs, dropout_p=0.5, enable_gqa=True).square().sum()
    taped = torch.autograd.grad(loss, inputs, create_graph=True)
    assert_matches(taped, torch.autograd.grad(loss, inputs), **CLOSE)


def test_a_batch_of_gradients():
    def program(device):
        inputs = operands(device, 5, 6, widths=(8, 4))
        output = sdpa(*(x[0] for x in inputs))
        outer = torch.randn(3, *output.shape).to(device)
        return torch.autograd.grad(output, inputs, outer, is_grads_batched=True)

    assert_like_cpu(program, **CLOSE)


def holds_all_scores(step, tokens=4096):
    return re.search(rf"\b(\d+x)+{tokens}x{tokens}xf32|<{tokens}x{tokens}x", program_text(step))


@pytest.mark.parametrize("case", ["a list", "3-D", "a learnable bias", "dropout", "ALiBi"])
def test_nothing_holds_all_the_scores(case):
    inputs = operands(DEVICE, 4096)
    bias = torch.zeros(2, 1, 4096, device=DEVICE, requires_grad=True)

    def attend(*x):
        if case == "a list":
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
                return sdpa(*x)
        if case == "ALiBi":
            return sdpa(*x, LOOKALIKES[case](*places(DEVICE, 4096, 4096)))
        options = {"a learnable bias": {"attn_mask": bias}, "dropout": {"dropout_p": 0.1}}
        return sdpa(*(each[0] if case == "3-D" else each for each in x), **options.get(case, {}))

    assert not holds_all_scores(lambda: attend(*inputs).sum().backward())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("case", ["short", "dropout", "score_mod"])
def test_no_layers_scores_are_kept_for_its_backward_pass(case):
    batch, tokens = (128, 384) if case == "short" else (16, 1024)
    x = torch.empty(batch, 2, tokens, 8, device=DEVICE, requires_grad=True)

    def attend(y):
        if case == "score_mod":
            return flex_attention(y, y, y, lambda score, b, h, q, k: score + (k - q) / 99)
        return sdpa(y, y, y, dropout_p=0.1 * (case == "dropout"))

    def peak(layers):
        def step():
            y = x
            for _ in range(layers):
                y = attend(y)
            return torch.autograd.grad(y.sum(), x)

        return torch_tpu.estimate(step, "v6e").peak_bytes

    scores = batch * 2 * tokens**2
    assert (peak(6) - peak(2)) / 4 < 2 * scores


def test_scores_that_are_computed_again_drop_the_same_weights():
    """The output is linear in the values, so their gradient gives the loss back."""
    q, k, v = operands(DEVICE, 1024, batch=3, heads=(6, 6), widths=(8, 8))
    loss = sdpa(q, k, v, dropout_p=0.5).square().sum()
    assert_matches((torch.autograd.grad(loss, v)[0] * v).sum(), 2 * loss.cpu(), rtol=1e-4, atol=0)


def test_asking_for_the_math_backend_alone_does():
    inputs = operands(DEVICE, 4096)
    with sdpa_kernel(SDPBackend.MATH):
        assert holds_all_scores(lambda: sdpa(*inputs).sum().backward())
