"""The kernels' times beside their references', and the tuning of their blocks."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_tpu import _C
from torch_tpu._kernels import blocks
from torch_tpu._runtime import config
from torch_tpu._tools.doctor.timing import Step, median_seconds
from torch_tpu._tools.explain import explain
from torch_tpu_autoload import list_chips


def _is_interpreted() -> bool:
    return config.read().kernels == "interpret"


def _step(function: Callable[..., Any], *shapes: tuple[int, ...]) -> Step:
    inputs = [torch.randn(each).to("tpu", torch.bfloat16).requires_grad_() for each in shapes]
    return lambda: torch.autograd.grad(function(*inputs).square().sum(), inputs)


def _attention(causal: bool, small: bool) -> Step:
    shape = (1, 1, 512, 128) if small else (2, 16, 4096, 128)
    return _step(functools.partial(F.scaled_dot_product_attention, is_causal=causal), *[shape] * 3)


def _experts(small: bool) -> Step:
    rows, width = (1024, 128) if small else (4096, 4096)
    ends = (torch.tensor([0.1, 0.3, 0.65, 1]) * rows).to("tpu", torch.int32)
    return _step(lambda x, w: torch._grouped_mm(x, w, ends), (rows, width), (4, width, width))


#: Each with its gradient: the member of a tuning that it depends on, and the values to try.
_CASES: dict[str, tuple[Callable[[bool], Step], str, tuple[int, ...]]] = {
    "causal attention": (functools.partial(_attention, True), "causal_block", (512, 1024, 2048)),
    "full attention": (functools.partial(_attention, False), "block", (512, 1024, 2048)),
    "a grouped product": (_experts, "rows", (128, 256, 512)),
}


def _why_not() -> str:
    if config.read().kernels == "off":
        return "TORCH_TPU_KERNELS is off"
    return "" if list_chips() or _is_interpreted() else "only a TPU runs them"


def _obstacle(step: Step) -> str:
    with explain() as found:
        result = step()  # noqa: F841 (alive, so that it is computed)
        torch.accelerator.synchronize()
    reasons = (row["used"].partition("no: ")[2] for row in found.tables()["kernels"].rows)
    return next(filter(None, reasons), "")


def _seconds(step: Step, mode: str) -> float:
    _C.set_kernel_mode(getattr(_C.KernelMode, mode))
    _C.forget_programs()
    if (obstacle := _obstacle(step)) and mode != "off":
        raise RuntimeError(f"A kernel was not used, since {obstacle}")
    return median_seconds(step)


def times() -> str:
    """A kernel that does not compile costs only speed, and is reported. A wrong one fails."""
    if why := _why_not():
        return f"not run, since {why}"
    lines = ["interpreted" if _is_interpreted() else "each with its gradient"]
    for name, (make, _, _) in _CASES.items():
        if obstacle := _obstacle(make(True)):
            lines.append(f"{name:<20}NOT USED, since {obstacle}")
            if "values differ" in obstacle:
                raise RuntimeError(lines[-1])
            continue
        step = make(_is_interpreted())
        plain, kernel = (_seconds(step, mode) * 1e3 for mode in ("off", config.read().kernels))
        lines.append(f"{name:<20}{kernel:>10.3f} ms by the kernel, {plain:>10.3f} ms in plain XLA")
    return "\n".join(lines)


def tune() -> None:
    """Later runs with the same cache folder use what it finds."""
    chip = next(iter(list_chips()), blocks.INTERPRETED_CHIP)
    file = blocks.tuned_file(chip)
    if (why := _why_not()) or file is None:
        raise RuntimeError(f"Nothing can be tuned, since {why or 'the disk cache is off'}")
    best = blocks.on_trial
    try:
        best["causal_tokens"] = max(blocks.tuning_for(chip).causal_tokens, 4096)
        for name, (make, member, values) in _CASES.items():
            step, seconds = make(_is_interpreted()), {}
            for value in values:
                best[member] = value
                seconds[value] = _seconds(step, config.read().kernels)
                print(f"{name}, {member} {value}: {seconds[value] * 1e3:.3f} ms", flush=True)
            best[member] = min(seconds, key=seconds.__getitem__)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(best) + "\n")
    finally:
        best.clear()
    print(f"The fastest are kept in {file}")
