"""Grouped products, as a loop and by the interpreted kernel, against one product for each group."""

import itertools
import random

import pytest
import torch
from support import DEVICE, assert_like_cpu, assert_matches, count

CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def grouped(a, b, ends):
    """What belongs to no group is zero."""
    if not a.is_cpu:
        return torch._grouped_mm(a, b, torch.tensor(ends, dtype=torch.int32).to(a.device))
    spans = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))
    if a.dim() == 3:
        return grouped(b.T, a.mT, ends).T
    if b.dim() == 2:
        return torch.stack([a[:, each] @ b[each] for each in spans])
    parts = [a[each] @ weight for each, weight in zip(spans, b, strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - ends[-1], b.size(2))])


def with_gradients(device, shapes, ends, transposed=False):
    a, b = (torch.randn(each).to(device).requires_grad_() for each in shapes)
    output = grouped(a, b.mT if transposed else b, ends)
    return output, torch.autograd.grad(output, (a, b), torch.randn(output.shape).to(device))


@pytest.mark.parametrize("seed", range(4))
def test_uneven_and_empty_groups(kernel_expected, seed):
    pick = random.Random(seed)
    rows, depth, columns = (4 * pick.randint(32, 180) for _ in range(3))
    cuts = [pick.randint(0, rows) for _ in range(2)]
    ends = sorted([0, *cuts, cuts[0], *[rows] * (2 * (seed < 2))])
    weights = (len(ends), *((columns, depth) if seed % 2 else (depth, columns)))
    assert_like_cpu(
        lambda device: with_gradients(device, [(rows, depth), weights], ends, seed % 2), **CLOSE
    )


@pytest.mark.parametrize(
    ("shapes", "ends"),
    [
        ([(128, 256), (256, 132)], [128, 128, 256]),
        ([(3, 132, 128), (128, 260)], [4, 200, 260]),
        ([(256, 128), (2, 128, 128)], [0, 0]),
    ],
)
def test_the_other_forms(kernel_expected, shapes, ends):
    assert_like_cpu(lambda device: with_gradients(device, shapes, ends), **CLOSE)


def test_a_depth_of_several_tiles(kernel_expected):
    shapes = [(128, 4300), (2, 4300, 512)]
    assert_like_cpu(lambda device: with_gradients(device, shapes, [50, 128]), atol=2e-3, rtol=1e-4)


def test_rows_that_change_share_a_kernel(kernel_expected):
    for rows in (200, 208, 230, 215, 222):
        shapes, ends = [(rows, 128), (2, 128, 128)], [70, rows]
        assert_like_cpu(lambda device, s=shapes, e=ends: with_gradients(device, s, e), **CLOSE)
    assert count("padded_launches") >= 3


@pytest.mark.parametrize("form", ["rows", "columns", "shared", "batch"])
def test_scaled_float8(mode, form):
    ends, left, right = [48, 48, 144], (3, 144, 144), (3, 144, 144)
    a = torch.randn(left[form in ("rows", "shared") :]).to(torch.float8_e4m3fn)
    b = torch.randn(right[form in ("columns", "shared") :]).to(torch.float8_e4m3fn)
    of_rows, of_columns = torch.rand(2, 3, 144)
    group = torch.tensor([0] * 48 + [2] * 96)
    exact = a.float() @ b.float() if form == "batch" else grouped(a.float(), b.float(), ends)
    if form == "rows":
        scales, factor = (of_rows[0], of_columns), of_rows[0, :, None] * of_columns[group]
    elif form == "columns":
        scales, factor = (of_rows, of_columns[0]), of_rows[group].T * of_columns[0]
    else:
        scales = [x.flatten() if form == "shared" else x for x in (of_rows, of_columns)]
        factor = of_rows[:, :, None] * of_columns[:, None]
    offsets = None if form == "batch" else torch.tensor(ends, dtype=torch.int32).to(DEVICE)
    actual = torch._scaled_grouped_mm(*(x.to(DEVICE) for x in (a, b, *scales)), offsets)
    assert_matches(actual, (exact * factor).bfloat16())


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_a_float32_result_of_bfloat16_matrices(name):
    batch = (2,) * name.startswith("b")
    shapes = [(5, 3)] * ("add" in name) + [(*batch, 5, 300), (*batch, 300, 3)]
    inputs = [torch.randn(each).bfloat16() for each in shapes]
    product = getattr(torch, name)
    actual = product(*(x.to(DEVICE) for x in inputs), out_dtype=torch.float32)
    assert_matches(actual, product(*(x.float() for x in inputs)), atol=1e-4, rtol=1e-5)
    with pytest.raises(RuntimeError, match="out_dtype must be the same as input dtype or fp32"):
        product(*(x.to(DEVICE) for x in inputs), out_dtype=torch.float16)
