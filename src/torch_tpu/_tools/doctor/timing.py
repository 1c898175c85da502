"""Times on the device, beside what the estimate says of the same steps."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

from torch_tpu import _C, _estimate, tpu
from torch_tpu._runtime import config
from torch_tpu._tools.doctor.installation import plugin_version
from torch_tpu_autoload import list_chips
from torch_tpu_autoload.chips import CHIPS

Step = Callable[[], object]
_SECONDS, _ROUNDS = 0.3, 3


def _matmul() -> Step:
    x = torch.randn(4096, 4096).to("tpu", torch.bfloat16)
    return lambda: x @ x


def _update() -> Step:
    x = torch.ones(8192, 4096, device="tpu")
    return lambda: x.add_(1)


def _training() -> Step:
    model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))
    optimizer = torch.optim.SGD(model.to("tpu", torch.bfloat16).parameters())
    x = torch.randn(2048, 1024).to("tpu", torch.bfloat16)

    def step() -> None:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _seconds(step: Step, calls: int) -> float:
    """For each call, when they are launched one after another and waited for once."""
    start = time.perf_counter()
    for _ in range(calls):
        result = step()  # noqa: F841 (alive, so that it is computed)
        _C.launch_pending(tpu.current_device())
    tpu.synchronize()
    return (time.perf_counter() - start) / calls


def median_seconds(step: Step) -> float:
    tpu.synchronize()
    _seconds(step, 2)  # it compiles
    tpu.wait_for_compiles()
    calls = max(round(_SECONDS / _seconds(step, 1)), 1)
    return statistics.median(_seconds(step, calls) for _ in range(_ROUNDS))


def _estimated(step: Step) -> str:
    chip = next(iter(list_chips()), config.read().target)
    if chip not in CHIPS:
        return "no estimate, with no chip to make it for"
    estimate = _estimate.estimate(step, chip)
    text = f"{estimate.seconds * 1e3:.3f} ms estimated for {chip}"
    if estimate.sources["cycles"] == "libtpu":
        text += f", and {estimate.cycles / CHIPS[chip].clock_hz * 1e3:.3f} ms by libtpu"
    return text


def times() -> str:
    lines = []
    for name, make in {
        "bfloat16 matmul, 4096 cubed": _matmul,
        "adding to 128 MiB in place": _update,
        "an MLP's training step": _training,
    }.items():
        step = make()
        median = median_seconds(step)
        lines.append(f"{name:<32}{median * 1e3:>10.3f} ms measured; {_estimated(step)}")
    return "\n".join([f"on {tpu.get_device_name()} ({plugin_version()})", *lines])
