"""The forms that libtpu has not been seen to take, which docs/first_run.md lists."""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from torch_tpu import _C, tpu
from torch_tpu._tools.doctor import decoding, iterations
from torch_tpu._tools.doctor.models import Work, like_cpu


def _with_gradients(make: Callable[[], nn.Module], *shape: int) -> Work:
    def work(device: str) -> torch.Tensor:
        layer = make().to(device)
        x = torch.randn(shape, dtype=next(layer.parameters()).dtype).to(device).requires_grad_()
        y = layer(x)
        gradients = torch.autograd.grad(y, [x, *layer.parameters()], y)
        return torch.cat([each.flatten() / each.abs().max() for each in (y, *gradients)])

    return work


def _three_passes(device: str) -> torch.Tensor:
    with tpu.precision(tpu.Precision.HIGH):
        return _with_gradients(lambda: nn.ConvTranspose3d(8, 2, 3, 2), 2, 8, 4, 4, 4)(device)


def _bits_of_floats(device: str) -> torch.Tensor:
    a, b = (torch.randn(2, 256) * torch.randint(-12, 12, (2, 256)).float().exp2()).to(device)
    results = [a % b, a // b, a.round(decimals=2), a.ldexp(b.sign())]
    return torch.stack(results).view(torch.int32)


def _other_widths(device: str) -> torch.Tensor:
    x = torch.randint(-(2**31), 2**31, (8, 16), dtype=torch.int32).to(device) + 1
    wide = x.view(torch.int64) + (2**40 + 5)
    return (wide.view(torch.uint8) ^ 1).view(torch.int16)


def _wide_branches(device: str) -> torch.Tensor:
    def choose(n: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        n, x = torch.cond(n.sum() > 0, lambda: (n + 1, x * 2), lambda: (n - 1, x * 3))
        return n + x

    run = choose if device == "cpu" else torch.compile(choose, fullgraph=True)
    return run(torch.arange(4).to(device), torch.arange(4.0).double().to(device))


def _folded_constants(device: str) -> torch.Tensor:
    zeros = torch.zeros(2, 4, dtype=torch.int32, device=device)
    table = torch.cat([zeros, ~zeros])
    order = -table[:, 0]
    nan = zeros.float() / zeros.float()
    results = [table < ~table, table.index_select(1, order) + table.T, table.sort(0)[0]]
    return torch.cat([*results, nan.relu().isnan()])


def _padded_images(device: str) -> torch.Tensor:
    results = []
    for size in (11, 13, 17, 14):
        x = torch.randn(2, 3, size, size + 4).to(device).requires_grad_()
        resized = nn.functional.interpolate(x, (size + 2, 12), mode="bilinear")
        best = nn.functional.max_pool2d(resized, 2).flatten(1).topk(size - 8).values
        results += [each.flatten().cpu() for each in (best, *torch.autograd.grad(best.sum(), x))]
    return torch.cat(results)


def _quick_code(device: str) -> torch.Tensor:
    """The first two results are from the quick code, and the last from the final code."""
    start, results = torch.randn(8, 8).to(device), []
    for _ in range(3):
        x = start
        for _ in range(8):
            x = (x @ start).tanh() / 4
        results.append(x.cpu())
        tpu.wait_for_compiles()
    return torch.stack(results)


def _guarded_writes(device: str) -> torch.Tensor:
    layer = nn.Linear(8, 4).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), 0.5)
    for label in (1, 4, 2):  # the second is out of range, and its step must change nothing
        optimizer.zero_grad()
        with contextlib.suppress(IndexError):
            x, labels = torch.randn(2, 8).to(device), torch.tensor([0, label]).to(device)
            loss = nn.functional.nll_loss(layer(x), labels)  # no softmax: a chip's exp is coarse
            loss.backward()
            optimizer.step()
            loss.item()
    return layer.weight


def _blocked_logits(device: str) -> torch.Tensor:
    layer = nn.Linear(8, 16384).to(device)
    logits = layer(torch.randn(8192, 8).to(device))
    nn.functional.cross_entropy(logits, torch.randint(8, (8192,)).to(device)).backward()
    assert layer.weight.grad is not None
    return layer.weight.grad


def _sliding_window(device: str) -> torch.Tensor:
    x, places = (
        torch.randn(1, 1, 2304, 8).to(device).requires_grad_(),
        torch.arange(2304, device=device),
    )
    bias = torch.where((places[:, None] - places).abs() < 99, places / 999, -torch.inf)
    output = nn.functional.scaled_dot_product_attention(x, x, x, bias)
    return torch.autograd.grad(output[..., 4:].square().sum(), x)[0]


def _narrow_sums(device: str) -> torch.Tensor:
    a, b = torch.randn(2, 8, 256).bfloat16().to(device)
    result = ((a * b + a) * b - a).float()
    return torch.cat([result.flatten(), result.histc(8, -2, 2)])


def _even_scatters(device: str) -> torch.Tensor:
    order = torch.randint(8, (256,)).to(device).argsort(stable=True)
    rows = torch.randint(8, (256, 128)).bfloat16().to(device)
    return rows[:128].index_add(0, order // 2, rows.index_copy(0, order, rows)).float()


def _offload(device: str) -> torch.Tensor:
    x, gradients = torch.randn(256, 256).to(device).requires_grad_(), []
    for reads in (False, True):  # a read leaves what is saved on the host between two programs
        with torch.autograd.graph.save_on_cpu():
            loss = (x + 1).square().sum()
        if reads:
            loss.item()
        gradients.append(torch.autograd.grad(loss, x)[0].cpu())
    return torch.stack(gradients).to(device)


def _profile() -> str:
    with tempfile.TemporaryDirectory() as folder:
        with torch.profiler.profile() as profile:
            (torch.ones(8, 128, device="tpu") * 2).cpu()
        profile.export_chrome_trace(f"{folder}/trace.json")
        size = sum(path.stat().st_size for path in Path(folder).rglob("*.xplane.pb"))
    if _C.platform() == "tpu" and not size:
        raise RuntimeError("the plugin gave no trace")
    return f"a trace of {size} bytes" if size else "this plugin has no profiler"


def _compared(work: Work, tolerance: float) -> Callable[[], str]:
    return functools.partial(like_cpu, work, tolerance)


FORMS = {
    "passes side by side": _compared(
        _with_gradients(lambda: nn.Conv2d(3, 8, 3), 4, 3, 12, 12), 1e-5
    ),
    "passes one by one": _compared(
        _with_gradients(lambda: nn.Conv2d(8, 8, 3, groups=8), 8, 8, 12, 12), 1e-5
    ),
    "three passes": _compared(_three_passes, 1e-4),
    "padded channels": _compared(
        _with_gradients(lambda: nn.Conv1d(2, 3, 3).double(), 2, 2, 9), 1e-9
    ),
    "long division": _compared(_bits_of_floats, 0),
    "shifts for bitcasts": _compared(_other_widths, 0),
    "64-bit branches": _compared(_wide_branches, 0),
    "folded constants": _compared(_folded_constants, 0),
    "guarded writes": _compared(_guarded_writes, 1e-5),
    "blocked logits": _compared(_blocked_logits, 1e-3),
    "a sliding window": _compared(_sliding_window, 2e-3),
    "narrow sums": _compared(_narrow_sums, 0),
    "even scatters": _compared(_even_scatters, 0),
    "padded images": _compared(_padded_images, 1e-4),
    "live keys": _compared(decoding.live_keys, 1e-3),
    "paged attention": _compared(decoding.pages, 1e-3),
    "thresholds": _compared(decoding.top_k, 0),
    "int4 weights": _compared(decoding.int4, 1e-3),
    "sparse entries": _compared(iterations.sparse_entries, 1e-4),
    "eigenvalues": _compared(iterations.eigenvalues, 1e-4),
    "suppression": _compared(iterations.suppression, 0),
    "quick code": _compared(_quick_code, 1e-3),
    "offload": _compared(_offload, 0),
    "the profiler": _profile,
}


def unconfirmed() -> str:
    lines, failed = [], []
    for name, attempt in FORMS.items():
        print(f"trying {name}", flush=True)  # for the log, should it hang or crash
        try:
            lines.append(f"{name}: {attempt()}")
        except Exception as error:
            lines.append(f"{name}: FAILED: {error}")
            failed.append(name)
    if failed:
        raise RuntimeError("\n".join([", ".join(failed), *lines]))
    return "\n".join([f"all {len(lines)} work", *lines])
