"""Programs whose sizes change: how many are compiled, and that padding never shows."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_like_cpu, assert_matches, count, on_strict, script_result

import torch_tpu


def on_both(function, *inputs, **tolerances):
    assert_like_cpu(lambda device: function(*(x.to(device) for x in inputs)), **tolerances)


def test_a_bucket_takes_one_compile():
    weight = torch.randn(16, 16)
    for rows in range(10, 120):
        on_both(lambda x, w: (x @ w).softmax(0).mean(0), torch.randn(rows, 16), weight)
    assert count("compiles") == 2
    assert count("launches") == count("padded_launches") + 1 == 110


def test_many_sizes_that_change_together_do_not_multiply_their_padding():
    shapes = [(5, 6, 7, 9, 10), (6, 9, 5, 11, 7), (17, 18, 19, 21, 22), (18, 17, 20, 19, 21)]
    for shape in shapes:
        on_both(lambda x: x.cos().amax(1), torch.randn(shape))
    assert count("padded_launches") == 3
    # Each may grow fourfold and by 2**24 elements. At 32 in every size the large two grow 12-fold.
    assert count("padding_flops") < 3 * count("useful_flops") + 3 * 2**24


@pytest.mark.parametrize(
    "make",
    [
        lambda shape, device: torch.zeros(shape, device=device),
        lambda shape, device: torch.tensor(2.0).to(device).expand(shape).contiguous(),
    ],
    ids=["zeros", "expanded"],
)
def test_an_array_that_takes_no_arithmetic_is_not_padded_for_free(make):
    shapes = [(5, 6, 7), (6, 9, 5), (7, 5, 11), (3, 4, 9)]
    for shape in shapes:
        assert_matches(make(shape, DEVICE), make(shape, "cpu"))
    assert count("padded_launches") > 0
    # The bounds are chosen by this count. Left out of it, each array would be padded to 256**3.
    assert count("useful_flops") >= math.prod(shapes[-1])
    assert count("padding_flops") < len(shapes) * 2**21


def test_fixed_sizes_with_a_short_last_batch_are_never_padded():
    for _ in range(3):
        for rows in (32, 32, 32, 7):
            on_both(lambda x: x.cos().mean(0), torch.randn(rows, 13))
    assert (count("compiles"), count("padded_launches")) == (2, 0)


def test_sizes_that_come_to_rest_get_an_exact_program():
    def run(rows):
        on_both(lambda x: x.tanh().var(0), torch.randn(rows, 11))

    for rows in [5, 6, *[7] * 40]:
        run(rows)
    assert count("compiles") == 3
    torch.tpu.reset_stats()
    run(7)
    assert (count("compiles"), count("padded_launches")) == (0, 0)


def test_a_mask_that_selects_another_number_of_rows_each_time():
    def train(device):
        layer = torch.nn.Sequential(torch.nn.Linear(12, 9), torch.nn.BatchNorm1d(9)).to(device)
        optimizer, losses = torch.optim.SGD(layer.parameters(), 0.05), []
        for step in range(60):
            x = torch.randn(200, 12).to(device)
            loss = (layer(x[x[:, 0] > step % 7 / 5 - 0.5]) - 1).abs().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if step == 20:
                settled = count("compiles")
        assert count("compiles") == settled <= 8
        return losses, layer.state_dict()

    assert_like_cpu(train, rtol=1e-4, atol=1e-4)


def test_a_padded_tensor_is_an_ordinary_one(tmp_path, strict_compiler):
    for length in (5, 6, 7):
        x = torch.randn(3, length, 4)
        y = x.to(DEVICE).flatten(0, 1).exp()
        torch.tpu.synchronize()
    assert count("padded_launches") == 2
    expected = x.flatten(0, 1).exp()
    assert (y.shape, y.stride()) == (expected.shape, expected.stride())
    assert y.untyped_storage().nbytes() == expected.nbytes
    torch.save(y, tmp_path / "y")
    assert_matches([y, torch.load(tmp_path / "y"), copy.deepcopy(y)], [expected] * 3)
    assert_matches(y.view(torch.uint8) + 0, y.cpu().view(torch.uint8))
    assert torch_tpu.estimate(lambda: y.sum().item()).programs
    y[2, 1:] = expected[2, 1:] = 5
    assert_matches(y.resize_(30), expected.resize_(30))


def test_a_padded_tensor_moves_between_devices():
    source = """
        for n in (5, 6, 7):
            y = torch.arange(n, device="tpu:0") * 2
            moved = y.to("tpu:1")
        print(json.dumps([moved.tolist(), torch.tpu.stats()["padded_launches"]]))
    """
    assert script_result(source, TORCH_TPU_CPU_DEVICES=2) == [list(range(0, 14, 2)), 2]


def test_draws_do_not_depend_on_padding():
    def draw(length):
        torch.manual_seed(1)
        x = torch.ones(3, length, 5, device=DEVICE).flatten(0, 1)
        return [y.cpu() for y in (F.dropout(x), torch.randn_like(x), x.multinomial(2))]

    exact = draw(9)
    torch_tpu._C.forget_sizes()
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_NEVER):
        draw(11), draw(10)
        torch.tpu.reset_stats()
        assert_matches(draw(9), exact, rtol=0, atol=0)
    assert count("padded_launches") >= 3


def test_an_index_is_checked_against_the_true_size():
    def pick(rows, index):
        return torch.ones(rows, 3).to(DEVICE)[torch.tensor([0, index]).to(DEVICE)].cpu()

    pick(5, 4), pick(6, 5)
    with pytest.raises(IndexError, match="dimension of size 7"):
        pick(7, 7)
    assert count("padded_launches") == 2


@pytest.mark.parametrize(
    "exact_op",
    [
        lambda x: torch.fft.rfft(x, dim=0).real,
        lambda x: x * F.max_pool1d(x.T[None], len(x) - 4, 1, return_indices=True)[1].sum() / 99,
    ],
    ids=["takes no bounds", "has another structure for each size"],
)
def test_only_the_op_that_takes_no_bounds_is_compiled_again(exact_op):
    def layers(x):
        for _ in range(20):
            x = (x - x.mean(0)).tanh() * 1.1
        return x

    def run(rows):
        on_both(lambda x: layers(exact_op(layers(x))), torch.randn(rows, 3), rtol=1e-3, atol=1e-3)

    for rows in (29, 31, 37, 41, 43, 47):
        run(rows)
    torch.tpu.reset_stats()
    for rows in (53, 59, 61):
        run(rows)
    assert count("compiles") == 3
    assert count("padded_launches") >= 3


def test_a_move_between_paddings_gets_a_program_once_it_is_frequent():
    for length in (5, 6, 7):
        padded = torch.arange(length, device=DEVICE) + 1
        torch.tpu.synchronize()
    syncs = []
    for step in range(900):
        # It takes turns with other sizes, and so stays padded, for a reader that is exact.
        padded = torch.arange(7 + step % 3, device=DEVICE) + 1
        torch.tpu.synchronize()
        if step % 3 == 0:
            before = count("host_syncs")
            assert padded.flip(0).cumsum(0)[-2].item() == 27
            syncs.append(count("host_syncs") - before)
    assert (syncs[0], syncs[-1]) == (2, 1)


def test_the_check_of_a_mask_leaves_the_forward_pass_whole():
    layer, mask = torch.nn.Embedding(9, 4).to(DEVICE), torch.ones(5).to(DEVICE)
    hidden = layer(torch.tensor([1, 9]).to(DEVICE))
    pending = count("pending_ops")
    assert mask.all()
    assert count("pending_ops") == pending
    with pytest.raises(IndexError):
        hidden.cpu()


def test_an_evaluation_loop_that_reads_nothing_is_cut_at_each_batch():
    def evaluate(device):
        model = torch.nn.Sequential(*[torch.nn.Linear(6, 6) for _ in range(70)]).to(device)
        with torch.no_grad():
            return [model(torch.randn(rows, 6).to(device)).mean() for rows in range(7, 40)]

    assert_like_cpu(evaluate)
    assert count("launches") > 25
    assert count("compiles") <= 4


def weights(x, rows):
    """A matrix of `x`'s width that depends on nothing but its shape."""
    return (torch.arange(rows * x.size(-1)) % 5 / 5 - 0.4).view(rows, -1).to(x.device)


def written(x):
    y = x.clone()
    y[1:, 1:-1] = x[:-1, 2:].sin()
    return y


def places(x):
    return ((torch.arange(x.size(1) + 1) * 3) % x.size(1)).to(x.device)


# Each takes and gives [batch, length, width], of which the first two change.
STEPS = [
    lambda x: x.tanh() + x.mean(1, keepdim=True),
    lambda x: x - x.amax((0, 1)) + x.amin(1, keepdim=True),
    lambda x: x * x.softmax(1) + x.log_softmax(0),
    lambda x: x + x.logsumexp(1, keepdim=True) + x.std(),
    lambda x: F.linear(x, weights(x, x.size(-1))),
    lambda x: F.linear(x.transpose(0, 1), weights(x, x.size(-1))).transpose(0, 1),
    lambda x: F.batch_norm(x.mT, None, None, training=True).mT,
    lambda x: F.layer_norm(x, x.shape[1:]),
    lambda x: x.sort(1).values,
    lambda x: x.flatten(0, 1).sort(0, descending=True).values.view(x.shape),
    lambda x: x + x.topk(2, 1).values.sum(1, keepdim=True),
    lambda x: x.cumsum(1) / 4,
    lambda x: x + x.flatten().cumsum(0).view(x.shape) / 64,
    lambda x: x.flip(0, 1),
    lambda x: x.flatten(0, 1).flip(0).view(x.shape),
    lambda x: x.roll(2, 1),
    lambda x: torch.cat([x, x[:, 1:].cos(), x[:, :1]], 1),
    lambda x: x[:, 1:] - x[:, -1:],
    lambda x: torch.cat([x[:, ::2], x[:, 1:2], x[:, :1]], 1),
    lambda x: F.pad(x, (0, 0, 2, 1), value=0.5),
    lambda x: F.pad(x.mT, (1, 2), "reflect").mT,
    lambda x: x.reshape(x.size(1), x.size(0), -1),
    lambda x: x.mT.reshape(x.shape),
    lambda x: x.repeat(1, 2, 1),
    written,
    lambda x: x[:, places(x)],
    lambda x: x.index_add(1, places(x)[1:], x.sin()),
    lambda x: x + x.flatten(0, 1)[places(x)[1:]],
    lambda x: (x @ x.mT).tril().softmax(-1) @ x,
    lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0],
    lambda x: F.conv1d(x.mT, weights(x, 12).view(4, 4, 3), padding=1).mT,
    lambda x: F.conv1d(x.mT, weights(x, 3).view(4, 1, 3), stride=2, padding=4, groups=4).mT,
    lambda x: F.avg_pool1d(x.mT, 3, 1, 1, count_include_pad=False).mT,
    lambda x: F.max_pool1d(x.mT, 3, 1, 1).mT,
    lambda x: x + F.cross_entropy(x.flatten(0, 1), x.argmin(-1).flatten()),
    lambda x: (
        x + torch.rnn_tanh(x, x[None, :, 0], [weights(x, 4)] * 2, False, 1, 0, True, False, True)[0]
    ),
    lambda x: (x, x.sum().item())[0],
]


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 10)) for seed in range(150)]
)
def test_random_sequences_of_ops(seed):
    """Padding always holds NaN when it is made, so a leak would show. Ten seeds use every step."""
    order = random.Random(seed // 10).sample(STEPS, len(STEPS))
    chosen, sizes = order[seed % 10 :: 10], random.Random(seed)

    def run(x):
        y = x = x.detach().requires_grad_()
        for step in chosen:
            y = step(y)
        loss = (y * torch.arange(y.numel(), device=y.device).view(y.shape).cos()).sum()
        return y, torch.autograd.grad(loss, x)

    for _ in range(6):
        batch = sizes.randint(5, 7) if seed % 2 else 5
        on_both(run, torch.randn(batch, sizes.randint(9, 30), 4), rtol=1e-3, atol=1e-3)
    assert count("padded_launches") > 0


def with_gradient(function):
    def program(x):
        y = function(x.requires_grad_())
        weights = torch.arange(y.numel(), device=y.device).view_as(y).remainder(5)
        return y, torch.autograd.grad((y * weights).sum(), x)

    return program


IMAGES = [(11, 14), (13, 9), (17, 12), (10, 19), (21, 15), (12, 22), (15, 13), (19, 17)]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "bilinear"},
        {"mode": "bicubic", "align_corners": True},
        {"mode": "bilinear", "antialias": True},
    ],
    ids=str,
)
def test_images_are_resized_from_and_to_any_size(options):
    for number, (height, width) in enumerate(IMAGES * 2):
        size = 7 + number % 3, 23 + number % 4
        resize = with_gradient(lambda x, size=size: F.interpolate(x, size, **options))
        on_both(resize, torch.randn(2, 3, height, width), rtol=1e-5, atol=1e-4)
    assert count("padded_launches") >= 12
    assert count("compiles") <= 8


POOLINGS = [(2,), (3, 2, 1), (3, 1), (3, 2, 0, 1, True)]


@pytest.mark.parametrize("arguments", POOLINGS, ids=str)
def test_the_gradient_of_max_pooling_takes_any_size(arguments):
    for height, width in IMAGES:
        x = torch.randint(3, (2, 3, height, width)).float()
        x[0, 0] = -math.inf
        on_both(with_gradient(lambda x: F.max_pool2d(x, *arguments).clamp(min=-1)), x)
    assert count("padded_launches") >= 4


def test_the_same_in_the_tpus_form():
    """XLA's older emitters for the CPU keep to a window's order."""
    source = """
        from execution import test_changing_sizes as tests
        for arguments in tests.POOLINGS:
            torch.tpu.reset_stats()
            tests.test_the_gradient_of_max_pooling_takes_any_size(arguments)
        """
    on_strict(source, XLA_FLAGS="--xla_cpu_use_fusion_emitters=false")


@pytest.mark.parametrize("columns", [lambda k: 50, lambda k: k + k % 7], ids=["fixed", "changing"])
def test_topk_takes_any_k(columns):
    for k in range(3, 40):
        on_both(lambda x, k=k: tuple(x.topk(k)), torch.randn(2, columns(k)))
    assert count("compiles") <= 6


@pytest.mark.parametrize("batch_first", [False, True])
def test_packing_and_unpacking_take_any_lengths(batch_first):
    rnn = torch.nn.utils.rnn

    for _ in range(12):
        lengths = torch.randint(1, 9, (5,))

        def round_trip(x, lengths=lengths):
            packed = rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
            doubled = packed._replace(data=packed.data.cumsum(0))
            return rnn.pad_packed_sequence(doubled, batch_first, -2.5, total_length=10)[0]

        x = torch.randn((5, 9, 3) if batch_first else (9, 5, 3))
        on_both(with_gradient(round_trip), x, rtol=1e-5, atol=1e-4)
    assert count("compiles") <= 5
    with pytest.raises(RuntimeError, match="must be sorted"):
        rnn.pack_padded_sequence(torch.ones(3, 2, device=DEVICE), [1, 3])


def test_programs_that_differ_only_in_scalars_that_nothing_needs():
    for length in range(3, 9):
        x, table = torch.arange(length), torch.zeros(20).to(DEVICE)
        index = x.to(DEVICE) + 2
        (table * 2 if length % 2 else table).index_select(0, index)  # only its check is left
        assert_matches(index, x + 2)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("batch_first", [True, False])
def test_padding_sequences_whichever_is_the_longest(batch_first, side):
    def padded(*sequences):
        leaves = [each.requires_grad_() for each in map(torch.clone, sequences)]
        result = torch.nn.utils.rnn.pad_sequence(leaves, batch_first, -1.5, side)
        return result, torch.autograd.grad(result.square().sum(), leaves)

    for _ in range(30):
        on_both(padded, *(torch.randn(length, 2) for length in torch.randint(2, 12, (4,)).tolist()))
    assert count("compiles") <= 5
    assert count("programs_in_parts") == 0


def test_sequences_of_several_dtypes_are_padded_as_on_the_cpu():
    on_both(
        lambda *each: torch.nn.utils.rnn.pad_sequence(each), torch.arange(3), torch.randn(2) * 9
    )


def test_a_masks_count_is_read_once_for_each_value_and_view():
    def program(device):
        x = torch.randn(4, 4).to(device).requires_grad_()
        mask = (torch.rand(4, 4) < torch.linspace(0.1, 0.9, 4)).to(device)
        (x[mask] * x.sin()[mask]).sum().backward()
        assert count("host_syncs") == (device != "cpu")
        found = [x[0][mask[0]], x[0][mask[:, 0]], x[0][mask[1]], x[mask]]
        mask.logical_not_()
        return x.grad, found, x[mask]

    assert_like_cpu(program)
