"""What a step would cost on a TPU: by a model of the chip, and by libtpu where it is installed."""

import warnings
from collections.abc import Callable, Sequence

from torch_tpu._estimate import host_state
from torch_tpu._estimate.pricing import Pricing, Size, compile_all
from torch_tpu._estimate.progress import Progress
from torch_tpu._estimate.recording import Step, record
from torch_tpu._estimate.results import Estimate, Program
from torch_tpu._runtime import plugins
from torch_tpu_autoload.chips import CHIPS

__all__ = ["Estimate", "Program", "estimate", "estimate_program", "record"]


def _check_chip(chip: str) -> None:
    if chip not in CHIPS:
        raise ValueError(f"chip must be one of {', '.join(CHIPS)}, but is {chip!r}")


def _price(
    step: Step,
    chip: str,
    size: Size,
    libtpu: bool,
    progress: Progress,
    sequences: Sequence[tuple[int, int]] = (),
) -> Estimate:
    compiled = compile_all(step, chip, progress) if libtpu and plugins.can_load_libtpu() else {}
    weights = host_state.parameter_shapes() if size.batch else set()
    return Pricing(step, chip, progress, sequences=sequences).estimate(compiled, size, weights)


def estimate(
    step: Callable[[], object],
    chip: str = "v5e",
    *,
    batch_size: int | None = None,
    tokens: int | None = None,
    libtpu: bool = True,
    sequences: Sequence[tuple[int, int]] = (),
) -> Estimate:
    """Prices one steady-state call of `step()` on `chip`, without running its model.

    `step` is called a few times. It should return what it computes, since unused work is dropped.
    Tensors, gradients, optimizers, schedulers and generators are afterwards as they were; a tensor
    that `step` made and kept elsewhere has no value. No other thread may use the device meanwhile.

    `batch_size` and `tokens` are those of one call. With `libtpu=False`, an installed libtpu is not
    asked, which saves its compiles. `sequences` has each one's queries and keys, for
    `paged_attention`, which is otherwise priced as if its page table were full.
    """
    _check_chip(chip)
    size = Size(batch_size, tokens)
    if not all(0 <= queries <= keys for queries, keys in sequences):
        raise ValueError("each of sequences must be (queries, keys), with 0 <= queries <= keys")
    with Progress() as progress:
        recorded = record(step, chip, progress)
        for site in dict.fromkeys(each.site for each in recorded.placeholders):
            message = (
                "torch_tpu.estimate did not compute the value that this line reads, and took the "
                "model's results to be zeros. If it chooses what runs, a real run may differ."
            )
            warnings.warn_explicit(message, UserWarning, site.file, site.line)
        return _price(recorded, chip, size, libtpu, progress, sequences)


def estimate_program(stablehlo: str, chip: str = "v5e", *, libtpu: bool = True) -> Estimate:
    """Prices one launch of a StableHLO module, from any framework, in the same way."""
    _check_chip(chip)
    with Progress() as progress:
        return _price(Step.of_program(stablehlo), chip, Size(), libtpu, progress)
