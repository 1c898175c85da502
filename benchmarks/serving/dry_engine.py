"""The continuous batching of `transformers`, recorded for a chip and never run."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers

from torch_tpu._estimate import Estimate, recording
from torch_tpu._estimate.pricing import Pricing
from torch_tpu._estimate.progress import Progress
from torch_tpu._runtime import observers

CHIP = "v6e"
PAGE = transformers.ContinuousBatchingConfig().page_size
EndStep = Callable[[], recording.Step]


@contextlib.contextmanager
def dry_run() -> Iterator[EndStep]:
    with recording.dry_run(CHIP, observers.Watch(wants_sites=False)) as end_step, torch.no_grad():
        yield end_step


def manager_of(model: Any, requests: int, blocks: int) -> Any:
    generation = transformers.GenerationConfig(max_new_tokens=1000, eos_token_id=-1)
    settings = transformers.ContinuousBatchingConfig(
        num_blocks=blocks, max_requests_per_batch=requests
    )
    manager = model.init_continuous_batching(generation, settings)
    manager.batch_processor, manager.current_batch = manager._get_batch_processor(), 0
    return manager


def record(step: Callable[[], object], end_step: EndStep) -> recording.Step:
    """The second call, since the first also makes the weights."""
    for _ in range(2):
        result = step()  # noqa: F841 (alive, so that it is computed)
        recorded = end_step()
    return recorded


def record_batch(manager: Any, tokens: int, end_step: EndStep) -> recording.Step:
    processor = manager.batch_processor
    batches = processor.inputs_and_outputs
    size = next(size for size in batches.buckets if size >= tokens)
    run = processor.model_runner.compute_batch
    return record(lambda: run(manager.model, batches.padded(size, 0)), end_step)


def price(step: recording.Step, sequences: Sequence[tuple[int, int]]) -> Estimate:
    return Pricing(step, CHIP, Progress(), sequences=sequences).estimate({})
