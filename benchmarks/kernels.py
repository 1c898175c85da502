"""What the kernels and the blocked loss are worth. docs/kernels.md has the figures.

published   our projected time for each kernel timing from a real chip, over that timing
layers      two layers of Llama 8B on a v6e, as plain PyTorch and from `transformers`
windows     FlexAttention with a window against causal attention, projected and on this CPU
loss        a step over 128,000 words, blocked and with its logits kept, on this CPU
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_tpu
from benchmarks import environment, real_models
from benchmarks.calibration import timings
from torch_tpu_autoload.chips import CHIPS

Step = Callable[[], object]
_BATCH, _TOKENS, _WIDTH, _HEADS, _KEY_HEADS, _HEAD_WIDTH = 2, 8192, 4096, 32, 8, 128


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="tpu")


def _kernel_step(timing: timings.Timing) -> Step:
    """On arrays that are laid out as the published ones were."""
    arrays = [_empty(*shape) for shape in timing.shapes]
    if timing.op == "grouped_matmul":
        ends = torch.empty(len(arrays[1]), dtype=torch.int32, device="tpu")
        return lambda: torch._grouped_mm(arrays[0], arrays[1], ends)
    q, k, v = (x.transpose(1, 2) for x in arrays)
    fused = torch.ops.aten._scaled_dot_product_fused_attention_overrideable
    if timing.op == "attention":
        return lambda: fused(q, k, v, None, 0.0, timing.causal)[0]
    output, grad = (_empty(*arrays[0].shape[:3], v.size(3)).transpose(1, 2) for _ in range(2))
    normalizers = torch.empty(q.shape[:3], device="tpu")
    backward = torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward
    rest = output, normalizers, None, None, 0, 0, 0.0, timing.causal, None, None
    return lambda: backward(grad, q, k, v, None, [True, True, True, False], *rest)


def published() -> None:
    ratios = defaultdict(list)
    for timing in timings.load():
        is_ours = timing.op in ("attention", "attention_backward", "grouped_matmul")
        if timing.implementation == "kernel" and is_ours and not timing.source:
            seconds = torch_tpu.estimate(_kernel_step(timing), timing.chip).seconds
            ratios[timing.op, timing.chip].append(seconds / timing.seconds)
            ratios[timing.op, "all"].append(seconds / timing.seconds)
    for (op, chip), found in sorted(ratios.items()):
        median = statistics.median(found)
        print(f"{op}, {chip}: median {median:.2f}, worst {max(found):.2f} ({len(found)})")


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [_HEADS * _HEAD_WIDTH, _KEY_HEADS * _HEAD_WIDTH, _KEY_HEADS * _HEAD_WIDTH]
        self.projections = nn.ModuleList(nn.Linear(_WIDTH, each, bias=False) for each in widths)
        self.out = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.gate, self.up = (nn.Linear(_WIDTH, _WIDTH * 7 // 2, bias=False) for _ in range(2))
        self.down = nn.Linear(_WIDTH * 7 // 2, _WIDTH, bias=False)
        self.norms = nn.ModuleList(nn.RMSNorm(_WIDTH, 1e-5) for _ in range(2))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(y: Tensor) -> Tensor:
            first, second = y.chunk(2, -1)
            return y * cos + torch.cat([-second, first], -1) * sin

        y = self.norms[0](x)
        q, k, v = (f(y).unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2) for f in self.projections)
        y = F.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(y.transpose(1, 2).flatten(2))
        y = self.norms[1](x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def _training(parameters: list[nn.Parameter], loss: Callable[[], Tensor]) -> Step:
    optimizer = torch.optim.AdamW(parameters)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def layer_steps() -> dict[str, Step]:
    """Neither has an embedding or a head, and each also gives its input's gradient."""
    with torch.device("meta"):
        plain = nn.ModuleList([_Layer(), _Layer()])
        library = real_models.llama(2, _WIDTH, 8).model
    for model in (plain, library):
        model.bfloat16().to_empty(device="tpu")
    x = nn.Parameter(_empty(_BATCH, _TOKENS, _WIDTH))
    cos, sin = _empty(_TOKENS, _HEAD_WIDTH), _empty(_TOKENS, _HEAD_WIDTH)
    kept = (torch.arange(_TOKENS) < torch.tensor([[_TOKENS], [5000]])).long().to("tpu")

    def plain_loss() -> Tensor:
        x.grad = None
        return plain[1](plain[0](x, cos, sin), cos, sin).float().square().mean()

    def library_loss() -> Any:
        x.grad = None
        output = library(inputs_embeds=x, attention_mask=kept, use_cache=False)
        return output.last_hidden_state.float().square().mean()

    return {
        "plain": _training(list(plain.parameters()), plain_loss),
        "transformers, padded": _training(list(library.parameters()), library_loss),
    }


def layers() -> None:
    with torch.device("meta"):
        weights = 2 * sum(each.numel() for each in _Layer().parameters())
    causal_half = 2 * _BATCH * _HEADS * _TOKENS**2 * _HEAD_WIDTH
    flops = 6 * weights * _BATCH * _TOKENS + 2 * 3 * causal_half
    for name, step in layer_steps().items():
        estimate = torch_tpu.estimate(step, "v6e")
        share = flops / estimate.seconds / CHIPS["v6e"].bfloat16_flops
        holds = any(f"{_TOKENS}x{_TOKENS}" in each.stablehlo for each in estimate.programs)
        print(
            f"{name}: {estimate.seconds * 1e3:.1f} ms, {share:.1%} of peak", f"(quadratic: {holds})"
        )


def _seconds(steps: dict[str, Step], rounds: int) -> dict[str, float]:
    """Medians of rounds in which they take turns, after two that compile."""
    found = defaultdict(list)
    for _ in range(rounds + 2):
        for name, step in steps.items():
            start = time.perf_counter()
            result = step()  # noqa: F841 (alive, so that it is computed)
            torch_tpu.tpu.synchronize()
            found[name].append(time.perf_counter() - start)
        torch_tpu.tpu.wait_for_compiles()
    return {name: statistics.median(each[2:]) for name, each in found.items()}


def _attention_steps(heads: int, dtype: torch.dtype, trains: bool) -> dict[str, Step]:
    tokens = 16384
    shape = (1, heads, tokens, _HEAD_WIDTH)
    q, k, v = inputs = [
        torch.randn(shape).to("tpu", dtype).requires_grad_(trains) for _ in range(3)
    ]
    mask = create_block_mask(
        lambda b, h, q, k: (k <= q) & (q - k < 1024), 1, 1, tokens, tokens, "tpu"
    )
    torch_tpu.tpu.synchronize()

    def finished(output: Any) -> object:
        return torch.autograd.grad(output, inputs, inputs[0].detach()) if trains else output

    return {
        "causal": lambda: finished(F.scaled_dot_product_attention(q, k, v, is_causal=True)),
        "window": lambda: finished(flex_attention(q, k, v, block_mask=mask)),
    }


def windows() -> None:
    warnings.filterwarnings("ignore", "flex_attention called without")
    for trains in (False, True):
        name = "with its gradient" if trains else "forward"
        steps = _attention_steps(16, torch.bfloat16, trains)
        for chip in ("v5e", "v5p", "v6e", "v7"):
            causal, window = (torch_tpu.estimate(each, chip).seconds for each in steps.values())
            print(
                f"{name}, projected for {chip}: the window takes {window / causal:.2f} of the time"
            )
        causal, window = _seconds(_attention_steps(1, torch.float32, trains), 3).values()
        print(f"{name}, on this CPU: {window:.2f} s against {causal:.2f}")


def _loss_step(keeps_logits: bool) -> Step:
    words, width, tokens = 128_000, 256, 4096
    model = nn.Sequential(nn.Embedding(words, width), nn.Linear(width, words, bias=False)).to("tpu")
    labels = torch.randint(words, (tokens,)).to("tpu")
    kept: list[Tensor] = []

    def loss_of() -> Tensor:
        kept.clear()
        logits = model(labels)
        kept.extend([logits.detach()] * keeps_logits)
        return F.cross_entropy(logits, labels)

    return _training(list(model.parameters()), loss_of)


def _peak_gib(keeps_logits: bool) -> float:
    """Of this whole process."""
    step = _loss_step(keeps_logits)
    step()
    torch_tpu.tpu.synchronize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def loss() -> None:
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as fresh:
        peaks = fresh.map(_peak_gib, [False, True], chunksize=1)
    seconds = _seconds({"blocked": _loss_step(False), "kept": _loss_step(True)}, 3)
    for (name, each), peak in zip(seconds.items(), peaks, strict=True):
        print(f"{name}: {each:.2f} s, {peak:.2f} GiB")


def main() -> None:
    parts = {each.__name__: each for each in (published, layers, windows, loss)}
    parser = argparse.ArgumentParser(
        "python -m benchmarks.kernels",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    os.environ.update(environment.VARIABLES)
    for name in [only] if only else parts:
        print(f"\n{name}")
        parts[name]()


if __name__ == "__main__":
    main()
