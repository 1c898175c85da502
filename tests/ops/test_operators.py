"""What PyTorch's test databases leave out. test_conformance.py runs those."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_like_cpu, assert_matches, count, program_text

OTHER_DTYPES = [
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
    torch.complex64,
]


def test_every_core_aten_op_has_a_kernel_or_is_made_of_other_ops():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    keys = ["PrivateUse1", "CompositeImplicitAutograd", "CompositeExplicitAutograd"]
    core = []
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::"):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            core += [name] if torch.Tag.core in op.tags else []
    assert len(core) > 150
    # A structured op has this key too, but then also a kernel for the CPU.
    pieced = {name for name in core if has(name, "CompositeExplicitAutogradNonFunctional")}
    served = {name for name in core if any(has(name, key) for key in keys)}
    assert set(core) == served | {name for name in pieced if not has(name, "CPU")}


def test_no_kernel_takes_a_gradient_away():
    """Autograd differentiates a CompositeImplicit op through its parts, unless it has a kernel."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    replaced = {
        name
        for name in torch._C._dispatch_get_all_op_names()
        if has(name, "PrivateUse1")
        and has(name, "CompositeImplicitAutograd")
        and not has(name, "CPU")
    }
    layers = {
        f"aten::{cell}.{form}"
        for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        for form in ("input", "data")
    } | {"aten::scaled_dot_product_attention", "aten::_pad_packed_sequence", "aten::pad_sequence"}
    assert replaced == {"aten::_has_compatible_shallow_copy_type", *layers}
    assert all(has(name, "AutogradPrivateUse1") for name in layers)


@pytest.mark.parametrize("first", [torch.float32, *OTHER_DTYPES, torch.int8, torch.int16], ids=str)
def test_type_promotion(first):
    def program(device):
        x = torch.tensor([0, 1, 3]).to(device, first)
        others = [2, 1.5, True, 1j]
        for dtype in [torch.float32, *OTHER_DTYPES]:
            host = torch.tensor(2).to(dtype)
            others += [host, host.to(device), host.expand(3).to(device)]
        # With a complex scalar, a 16-bit float may give a complex type of 16-bit parts.
        results = [(y, torch.result_type(x, y)) for y in others]
        others = [y for y, dtype in results if not (dtype.is_complex and dtype.itemsize == 4)]
        return [op(x, y) for op in (torch.add, torch.mul, torch.div, torch.eq) for y in others]

    assert_like_cpu(program)


def test_special_values():
    def program(device):
        x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.5, -2.5, 3e38]).to(device)
        pairs = [
            torch.maximum,
            torch.fmin,
            torch.remainder,
            torch.floor_divide,
            torch.pow,
            torch.lt,
        ]
        singles = [
            F.relu,
            F.silu,
            torch.sigmoid,
            torch.tanh,
            torch.sign,
            torch.round,
            torch.signbit,
        ]
        whole = [torch.max, torch.argmin, torch.sort, lambda t: t.topk(3), lambda t: t.softmax(0)]
        return (
            [op(x[:, None], x) for op in pairs],
            [op(x) for op in singles + whole],
            x.clamp(-1, 1),
            x.bfloat16(),
        )

    assert_like_cpu(program)


def test_a_failed_factorisation_says_where():
    a = torch.stack([torch.eye(4), torch.tensor([1.0, 2, -1, 3]).diag(), torch.ones(4, 4)])
    assert_like_cpu(lambda device: torch.linalg.cholesky_ex(a.to(device)).info)
    assert_like_cpu(lambda device: torch.linalg.inv_ex(a.to(device)).info)
    with pytest.raises(torch.linalg.LinAlgError, match="minor of order 3"):
        torch.linalg.cholesky(a.to(DEVICE))


def test_a_convolution_of_an_image_smaller_than_its_kernel():
    def program(device):
        x, w = (torch.randn(2, 2, n, n).to(device).requires_grad_() for n in (2, 3))
        y = F.conv2d(x, w, stride=2, padding=1)
        return y, torch.autograd.grad(y.square().sum(), (x, w))

    assert_like_cpu(program)


@pytest.mark.parametrize("pool", [F.avg_pool2d, F.max_pool2d])
@pytest.mark.parametrize("padding", [0, 2])
def test_a_pooling_window_far_larger_than_its_input(pool, padding):
    def program(device):
        x = torch.randn(2, 3, 7, 9).to(device).requires_grad_()
        y = pool(x, (1280, 4), padding=padding, ceil_mode=True)
        return y, torch.autograd.grad(y.square().sum(), x)

    assert_like_cpu(program)
    assert "1280" not in program_text(lambda: program(DEVICE)[1][0].cpu())


def test_in_place_and_out_forms():
    def program(device):
        x, y = torch.randn(2, 3, 4).to(device)
        wide, indices = x.new_empty(0, dtype=torch.float64), x.new_empty(0, dtype=torch.long)
        values, strided = x.new_empty(0), x.new_zeros(4, 6)
        torch.add(x, y, alpha=2, out=wide)
        torch.max(x, 1, out=(values, indices))
        torch.mm(x.T, y[:, :3], out=strided[:, ::2])
        x.T.mul_(y.T.double()).clamp_(min=0).cumsum_(0)
        return wide, values, indices, strided, x, y.lt_(0), torch.sum(y, 0, out=wide.new_empty(0))

    assert_like_cpu(program)


def test_foreach_ops():
    def program(device):
        xs, ys = ([torch.rand(n).to(device) + 1 for n in (2, 3)] for _ in "xy")
        versions = [x._version for x in xs]
        torch._foreach_addcdiv_(xs, ys, ys, [0.5, 2])
        torch._foreach_mul_(xs, torch.tensor(3.0).to(device))
        torch._foreach_lerp_(xs, ys, 0.25)
        changed = [x._version > version for x, version in zip(xs, versions, strict=True)]
        sums = torch._foreach_add(xs, ys, alpha=-2)
        return xs, changed, sums, torch._foreach_norm(xs, 1), torch._foreach_pow(2, ys)

    assert_like_cpu(program)


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "masking"),
    [
        (5, 7, 4, "causal"),
        (700, 700, 4, "causal"),
        (600, 300, 2, "causal"),
        (5, 7, 2, "mask"),
        (2700, 2700, 2, "causal"),
        (2100, 2050, 4, "mask"),
    ],
)
def test_attention(queries, keys, heads, masking):
    def program(device):
        q = torch.randn(2, queries, 4, 8).to(device).transpose(1, 2).requires_grad_()
        k, v = (torch.randn(2, heads, keys, 8).to(device).requires_grad_() for _ in "kv")
        mask = torch.rand(2, 1, queries, keys) < 0.5
        mask[0, 0, 1] = False  # a query that sees nothing
        options = {"attn_mask": mask.to(device)} if masking == "mask" else {"is_causal": True}
        y = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
        return y, torch.autograd.grad(y, (q, k, v), torch.randn(y.shape).to(device))

    assert_like_cpu(program)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_statistics_of_data_far_from_zero(dtype):
    x = (torch.randn(64, 8, 32) + (1000 if dtype is torch.float32 else 20)).to(dtype)
    norms = [
        lambda t: F.layer_norm(t, [32]),
        lambda t: F.batch_norm(t, None, None, training=True),
        lambda t: F.group_norm(t, 2),
        lambda t: t.var(2),
    ]
    for norm in norms:
        exact = norm(x.double())
        ours, cpu = ((norm(x.to(d)).cpu() - exact).abs().max() for d in (DEVICE, "cpu"))
        # The CPU's var accumulates in float64, so its error can be less than one rounding.
        assert ours <= 4 * max(cpu, torch.finfo(dtype).eps * exact.abs().max())


@pytest.mark.parametrize("axis", [0, 1])
def test_statistics_do_not_depend_on_how_well_the_target_sums(axis):
    """Every partial sum here rounds the same way, and the spread is a few roundings of the mean."""
    x = (torch.randint(4, (3000, 4)) / 16 + 700_000.0).movedim(0, axis).contiguous()
    variance, mean = torch.var_mean(x.double(), axis, correction=0)
    ours = x.to(DEVICE)
    samples = ours.movedim(axis, 0)
    found = [
        torch.var_mean(ours, axis, correction=0),
        torch.native_batch_norm(samples, None, None, None, None, True, 0, 0)[:0:-1],
        torch.native_layer_norm(samples.T, [3000], None, None, 0)[:0:-1],
    ]
    for i, (spread, centre) in enumerate(found):
        assert_matches(centre.flatten(), mean.float(), rtol=0, atol=1 / 16)
        assert_matches(spread.flatten() ** (-2 if i else 1), variance.float(), rtol=1e-4, atol=0)


def test_sums_of_16_bit_floats_accumulate_in_float32():
    for dtype, op in itertools.product([torch.bfloat16, torch.float16], [torch.sum, torch.mean]):
        x = torch.full([5000], 0.25, dtype=dtype)
        assert_matches(op(x.to(DEVICE)), op(x), rtol=0, atol=0)


def test_masks_read_one_count_or_none():
    x = torch.arange(6.0).to(DEVICE)
    x[x > 3] = -1
    assert count("host_syncs") == 0
    picked = x[x > 1]
    assert count("host_syncs") == 1
    assert picked.tolist() == [2, 3]


def test_a_batch_of_matrices_times_a_vector():
    assert_like_cpu(lambda device: torch.randn(2, 3, 4).to(device) @ torch.randn(4).to(device))


@pytest.mark.parametrize(
    ("left", "right", "ends"),
    [
        ((600, 8), (5, 8, 4), [0, 256, 260, 260, 600]),
        ((3, 4, 8), (8, 16), [4, 8, 16]),
        ((8, 600), (600, 4), [12, 12, 520, 600]),
        ((2, 4, 8), (2, 8, 4), None),
    ],
)
def test_grouped_products(left, right, ends):
    def program(device):
        a, b = (
            (torch.randint(-4, 5, shape) / 4).to(device).requires_grad_() for shape in (left, right)
        )
        y = torch._grouped_mm(a, b, ends and torch.tensor(ends, dtype=torch.int32).to(device))
        return y, torch.autograd.grad(y, (a, b), (torch.randint(-4, 5, y.shape) / 4).to(device))

    assert_like_cpu(program)


def test_new_group_sizes_compile_nothing_and_a_nan_stays_in_its_group():
    a, b = torch.ones(8, 4), torch.ones(2, 4, 4)
    b[1] = torch.nan
    for split in 3, 6:
        ends = torch.tensor([split, 8], dtype=torch.int32)
        y = torch._grouped_mm(a.to(DEVICE), b.to(DEVICE), ends.to(DEVICE)).cpu()
        assert y.isnan().any(1).tolist() == [False] * split + [True] * (8 - split)
    assert count("compiles") == 1


FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@pytest.mark.parametrize("dtype", [*FLOAT8, torch.float8_e8m0fnu], ids=str)
def test_float8_storage_and_casts(dtype):
    def program(device):
        every = torch.arange(256, dtype=torch.uint8).view(dtype).to(device)
        every = every[1:] if dtype is torch.float8_e8m0fnu else every  # its first is denormal
        x = (torch.randn(500) * 20).abs().to(device)
        stored = torch.cat([every[:8], every[::9]]).float()  # XLA may change a NaN's bits
        return every.float(), x.to(dtype).view(torch.uint8), stored

    assert_like_cpu(program, rtol=0, atol=0)


@pytest.mark.parametrize("result", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("by_row", [False, True])
def test_scaled_products(by_row, result):
    def program(device):
        a, b = (
            (torch.randint(-8, 9, (n, 32)) / 4).to(device, dtype)
            for n, dtype in zip((16, 48), FLOAT8, strict=False)
        )
        shapes = [(16, 1), (1, 48)] if by_row else [(), ()]
        scales = [(2.0 ** torch.randint(-2, 2, shape)).to(device) for shape in shapes]
        if device == "cpu":  # which lacks these ops in torch 2.11. The sums are exact.
            return [(a.float() @ b.float().T * scales[0] * scales[1]).to(result).float()] * 2
        recipe = F.ScalingType.RowWise if by_row else F.ScalingType.TensorWise
        return [
            torch._scaled_mm(a, b.T, *scales, out_dtype=result).float(),
            F.scaled_mm(a, b.T, scales[0], recipe, scales[1], recipe, output_dtype=result).float(),
        ]

    assert_like_cpu(program, rtol=0, atol=0)


def test_int8_products_and_fake_quantization():
    def program(device):
        a, b = (torch.randint(-128, 128, (32, 32), dtype=torch.int8).to(device) for _ in "ab")
        x, scales = torch.randn(4, 32).to(device).requires_grad_(), torch.rand(32).to(device) / 64
        zeros = torch.randint(8, (32,), dtype=torch.int32).to(device)
        rounded = [
            torch.fake_quantize_per_tensor_affine(x, 0.125, 3, 0, 15),
            torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[0], 0, 255),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, 0, 255),
        ]
        products = torch._int_mm(a, b), torch._weight_int8pack_mm(x.detach(), a, scales)
        return products, rounded, torch.autograd.grad(sum(rounded).sum(), x)

    assert_like_cpu(program)


@pytest.mark.parametrize("concatenated", [False, True])
def test_ctc_with_repeats_empty_and_impossible_targets(concatenated):
    def program(device, lengths=(4, 0, 3, 2)):
        logits = torch.randn(9, 4, 5).to(device).requires_grad_()
        targets = torch.tensor([[1, 1, 2, 2], [3, 3, 3, 3], [4, 4, 4, 1], [2, 3, 1, 1]])
        if concatenated:
            targets = torch.cat([row[:n] for row, n in zip(targets, lengths, strict=True)])
        given = logits.log_softmax(2), targets.to(device), [9, 5, 4, 7], lengths
        loss = F.ctc_loss(*given, reduction="none", zero_infinity=True)
        return loss, torch.autograd.grad(loss.sum(), logits)

    assert_like_cpu(program)
    torch.tpu.reset_stats()
    assert_like_cpu(lambda device: program(device, (2, 4, 2, 1)))
    assert count("compiles") == 0


def test_fractional_pooling_with_given_samples():
    def program(device):
        results = []
        for pool, shape in (
            (F.fractional_max_pool2d, (9, 14)),
            (F.fractional_max_pool3d, (7, 9, 12)),
        ):
            x = torch.randn(2, 3, *shape).to(device).requires_grad_()
            samples = torch.rand(2, 3, len(shape)).to(device)
            y, indices = pool(x, 2, 4, return_indices=True, _random_samples=samples)
            results.append((y, indices, torch.autograd.grad(y.square().sum(), x)))
        return results

    assert_like_cpu(program)


def test_histograms_of_whole_numbers_on_their_edges():
    x = torch.arange(42.0)
    assert_like_cpu(
        lambda device: [
            x.to(device).histc(41),
            x.to(device).histogram(41),
            x.to(device).histc(7, 3, 24),
        ]
    )
    assert x.long().to(DEVICE).histc(6, 0, 41).tolist() == [7] * 6  # integers, as on CUDA


@pytest.mark.parametrize("bins", [1, 8, 1024, 1025])
def test_a_tpu_counts_into_few_bins_without_a_scatter(bins):
    x = torch.cat([torch.arange(-64.0, 2200) / 2, torch.tensor([torch.nan, torch.inf])])
    assert_like_cpu(lambda device: x.to(device).histc(bins, 0, bins))
    assert ("scatter" in program_text(lambda: x.to(DEVICE).histc(bins, 0, bins))) == (bins > 1024)


def test_a_tpu_adds_and_multiplies_bfloat16_as_it_is():
    def chain(a, b, c):
        return (a * b + c) * a - b * c

    inputs = [torch.randn(shape).mul(9).bfloat16() for shape in [(64, 999), (999,), (64, 1)]]
    moved = [x.to(DEVICE) for x in inputs]
    assert_matches(chain(*moved), chain(*inputs), rtol=0, atol=0)
    assert "f32" not in program_text(lambda: chain(*moved))
    for scalar in (1.001, torch.tensor(1.001), torch.tensor(1.001, device=DEVICE)):
        assert_matches(moved[0] * scalar, (inputs[0].float() * 1.001).bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize("hermitian", [False, True])
def test_ldl_of_indefinite_matrices_has_lapacks_pivots(hermitian):
    def program(device):
        a = torch.randn(3, 9, 9, dtype=torch.cdouble)
        a = (a + (a.mH if hermitian else a.mT)) * (1 - 0.9 * torch.eye(9))
        factors, pivots = torch.linalg.ldl_factor(a.to(device), hermitian=hermitian)
        assert (pivots < 0).any()
        sides = torch.randn(3, 9, 2, dtype=torch.cdouble).to(device)
        return factors, pivots, torch.linalg.ldl_solve(factors, pivots, sides, hermitian=hermitian)

    assert_like_cpu(program)


def test_low_rank_factorisations_recover_a_matrix_of_that_rank():
    a = torch.randn(12, 3) @ torch.randn(3, 9)
    u, s, v = torch.svd_lowrank(a.to(DEVICE), q=3)
    assert_matches(u * s @ v.T, a)
    assert_matches(torch.pca_lowrank(a.to(DEVICE), q=3, center=False)[1], a.svd().S[:3])


GROWING = {
    "cumsum": lambda x: x.cumsum(0),
    "cummax": lambda x: x.cummax(0),
    "sort": lambda x: x.sort(),
    "solve": lambda x: torch.linalg.solve_ex(x, x),
    "eigh": torch.linalg.eigh,
    "svd": torch.linalg.svd,
    "ldl": torch.linalg.ldl_factor_ex,
    "matrix_exp": torch.matrix_exp,
    "float64 fft": lambda x: torch.fft.rfft(x.double()),
    "ctc": lambda x: F.ctc_loss(x[:, None], torch.ones(1, 2).long(), [len(x)], [2]),
    "lstm": torch.nn.LSTM,
    "gru": torch.nn.GRU,
    "rnn": torch.nn.RNN,
}


@pytest.mark.parametrize("name", GROWING)
def test_programs_do_not_grow_with_sizes(name):
    def lines(size):
        x, op = torch.randn(size, size).to(DEVICE), GROWING[name]
        if not isinstance(op, type):
            return program_text(lambda: op(x)).count("\n")
        layer = op(size, 4).to(DEVICE)
        return program_text(
            lambda: torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0)
        ).count("\n")

    assert 0 < lines(48) <= lines(12)


REFUSED = {
    "strided nested": lambda x: torch.nested.nested_tensor([x, x]).relu(),
    "quantized": lambda x: torch.quantize_per_tensor(x, 1.0, 0, torch.qint8),
    "quantized tensors": lambda x: x.new_empty(2, dtype=torch.qint8),
}


@pytest.mark.parametrize("layout", REFUSED)
def test_other_layouts_are_refused_by_name(layout):
    with pytest.raises(NotImplementedError, match=f"tpu device does not support .*{layout}"):
        REFUSED[layout](torch.eye(2).to(DEVICE))


def test_a_bfloat16_batch_norm_keeps_the_digits_of_its_mean_for_the_gradient():
    x, weights = (torch.randn(64, 4) + 60).bfloat16(), torch.rand(64, 4).bfloat16()

    def gradient(device, dtype):
        gain = torch.ones(4, device=device, dtype=dtype, requires_grad=True)
        y = F.batch_norm(x.to(device, dtype), None, None, gain, training=True)
        return torch.autograd.grad(y, gain, weights.to(y))[0].bfloat16()

    assert_matches(gradient(DEVICE, torch.bfloat16), gradient("cpu", torch.float64))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("size", [7, 130])
def test_double_products_as_sums_and_on_the_matrix_unit(dtype, size):
    a, b = torch.randn(2, size, size + 1, dtype=dtype), torch.randn(2, size + 1, 70, dtype=dtype)
    assert_like_cpu(lambda device: a.to(device) @ b.to(device))
    a, b = a.to(DEVICE), b.to(DEVICE)
    assert ("dot_general" in program_text(lambda: a @ b)) == (size == 130)


def test_bernoulli_into_another_dtype():
    odds = torch.tensor([1, 0, 1], dtype=torch.float64).to(DEVICE)
    for dtype in (torch.float32, torch.int64, torch.bool):
        out = torch.bernoulli(odds, out=torch.empty(0, dtype=dtype, device=DEVICE))
        assert (out.dtype, out.tolist()) == (dtype, [1, 0, 1])


def test_a_mask_of_bytes_warns():
    x, mask = torch.arange(3.0).to(DEVICE), torch.tensor([1, 0, 1], dtype=torch.uint8).to(DEVICE)
    with pytest.warns(UserWarning, match="uint8 is now deprecated"):
        assert x[mask].tolist() == [0, 2]


def test_new_memory_is_filled_under_deterministic_algorithms():
    def program(device):
        made = [torch.empty(2, dtype=dtype, device=device) for dtype in (torch.half, torch.int32)]
        grown = torch.ones(2, device=device).resize_(4)
        return made, grown, torch.empty_strided((2, 2), (1, 2), device=device), grown.sum(0)

    torch.use_deterministic_algorithms(True)
    try:
        assert_like_cpu(program)
    finally:
        torch.use_deterministic_algorithms(False)
