"""Records a script up to its first steady step."""

import contextlib
import importlib.util
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_tpu import _C
from torch_tpu._estimate import host_state
from torch_tpu._estimate.progress import Progress
from torch_tpu._estimate.recording import MOST_STEPS, Step, dry_run
from torch_tpu._runtime import observers
from torch_tpu._tools.fit import job
from torch_tpu._tools.fit.tokens import Counting, Tokens


class Recorded(NamedTuple):
    step: Step
    is_steady: bool
    #: The shapes of the parameters that the script had.
    weights: set[tuple[int, ...]]
    #: Only counted in a job.
    tokens: Tokens


class Enough(BaseException):
    """Ends the script. Its own handlers do not catch this."""


class _Steps:
    """A step ends with an optimizer's, or where a model returns with gradients off."""

    end_step: Callable[[], Step]

    def __init__(self, tell: Callable[[int], None]) -> None:
        self._tell = tell
        self.counting = Counting()
        self._last = Step([], [])
        self._is_steady = False
        self._count = 0
        self._optimizers: list[Any] = []  # alive, so that the last update is computed

    def _end(self) -> None:
        step = self.end_step()
        self.counting.end_step()
        self._count += 1
        self._last, self._is_steady = step, step.repeats(self._last) and self._count > 2
        if self._is_steady or self._count == MOST_STEPS:
            raise Enough
        self._tell(self._count + 1)

    def after_update(self, optimizer: Any, *_: Any) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        if optimizer is self._optimizers[0]:
            self._end()

    def after_model(self, _model: torch.nn.Module) -> None:
        if not (self._optimizers or torch.is_grad_enabled()):
            self._end()

    def finish(self) -> Recorded:
        """For a script that ends first: what is pending, and any products that came before it."""
        step = self._last
        if not self._is_steady:
            _C.launch_pending(_C.current_device())
            rest = self.end_step()
            every = {each.text: each for each in [*step.launches, *rest.launches]}.values()
            products = [x for x in every if re.search("dot_general|convolution", x.text)]
            step = Step(products or list(every), [*step.placeholders, *rest.placeholders])
        if not step.launches:
            raise job.ScriptError("The script ran nothing on the tpu device")
        return Recorded(step, self._is_steady, host_state.parameter_shapes(), self.counting.found())


@contextlib.contextmanager
def stopping_at_a_save(in_a_job: bool) -> Iterator[None]:
    """The model is not computed, so a checkpoint would hold zeros."""

    def stop(*_: Any, **__: Any) -> None:
        raise Enough

    savers: list[tuple[Any, str]] = [(torch, "save")]
    if importlib.util.find_spec("safetensors"):
        savers.append((importlib.import_module("safetensors.torch"), "serialize_file"))
    if in_a_job:
        for module in (
            "torch.distributed.checkpoint",
            "torch.distributed.checkpoint.state_dict_saver",
        ):
            savers += [(importlib.import_module(module), name) for name in ("save", "async_save")]
    with contextlib.ExitStack() as stack:
        for owner, name in savers:
            stack.enter_context(observers.replaced(owner, name, lambda _: stop))
        yield


def record(
    script: Callable[[], object],
    chip: str,
    progress: Progress,
    variant: str = "",
    chips: int | None = None,
) -> Recorded:
    """The programs name their ops' lines and modules, unless they are of a `variant`.

    With `chips`, the script is the first rank of a job on that many.
    """

    def tell(step: int) -> None:
        progress.task = f"recording step {step} for {chip} {variant}".rstrip()

    tell(1)
    steps = _Steps(tell)
    watch = observers.Watch(
        wants_sites=not variant, in_programs=not variant, after_model=steps.after_model
    )
    with contextlib.ExitStack() as stack:
        if chips:
            stack.enter_context(job.standing_in(chip, chips))
            stack.enter_context(register_module_forward_hook(steps.counting.after_module))
        stack.enter_context(register_optimizer_step_post_hook(steps.after_update))
        stack.enter_context(stopping_at_a_save(bool(chips)))
        steps.end_step = stack.enter_context(dry_run(chip, watch))
        try:
            alive = script()  # noqa: F841 (its tensors are still to be computed)
        except Enough:
            return steps.finish()
        return steps.finish()
