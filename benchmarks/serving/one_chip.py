"""A token of Llama 3.1 8B for sequences of mixed lengths, beside one read of what it needs."""

import gc
import random
from typing import Any

import torch
from torch import Tensor
from torchao import quantization

from benchmarks import real_models
from benchmarks.serving import dry_engine
from benchmarks.serving.dry_engine import CHIP, PAGE
from torch_tpu._estimate import Estimate
from torch_tpu._serving.attention import Layout, PagedStep, Sequences, Step
from torch_tpu_autoload.chips import CHIPS

LAYERS, WIDTH, VOCABULARY, KEY_HEADS = 32, 4096, 128_256, 8
TOKEN_BYTES = LAYERS * 2 * KEY_HEADS * real_models.HEAD_WIDTH * 2
INT4 = {"group_size": 128, "int4_packing_format": "tile_packed_to_4d"}
CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig(),
    "int8 activations too": quantization.Int8DynamicActivationInt8WeightConfig(),
    "int4": quantization.Int4WeightOnlyConfig(**INT4),
}


class StackedStep(Step):
    """A cache of the user's own, as `stack[layer]`."""

    def __init__(self, stack: Tensor, sequences: Sequences) -> None:
        super().__init__(stack.device)
        self._stack, self._sequences = stack, sequences

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, **more: Any) -> Tensor:
        own = PagedStep(self._stack[layer].flatten(0, 1), self._sequences, Layout(PAGE, {}))
        return own._attend(query, key, value, 0, **more)


def stacked_token(model: Any, count: int, blocks: int) -> Any:
    shape = LAYERS, blocks, PAGE, 2 * KEY_HEADS, real_models.HEAD_WIDTH
    stack = torch.zeros(shape, dtype=torch.bfloat16, device="tpu")
    tokens, *rest = (
        torch.zeros(size, dtype=torch.int32).to("tpu")
        for size in [(1, count), (count,), (count,), (count, 8), (count + 1,)]
    )

    def token() -> Tensor:
        step = StackedStep(stack, Sequences(*rest))
        return model(tokens, position_ids=tokens, **step.arguments()).logits.argmax(-1)

    return token


def project(lengths: list[int], way: str) -> Estimate:
    with torch.device("meta"):
        model = real_models.llama(LAYERS, WIDTH, VOCABULARY).bfloat16()
    blocks = sum(-(-length // PAGE) for length in lengths)
    gc.collect()
    with dry_engine.dry_run() as end_step:
        model.to_empty(device="tpu")
        if way in CONFIGS:
            quantization.quantize_(model, CONFIGS[way])
        if way == "stacked":
            model.set_attn_implementation("tpu_paged")
            step = dry_engine.record(stacked_token(model, len(lengths), blocks), end_step)
        else:
            manager = dry_engine.manager_of(model, max(len(lengths), 16), blocks)
            step = dry_engine.record_batch(manager, len(lengths), end_step)
    return dry_engine.price(step, [(1, length) for length in lengths])


def main() -> None:
    with torch.device("meta"):
        model = real_models.llama(LAYERS, WIDTH, VOCABULARY)
    held = 2 * model.num_parameters()
    read = held - 2 * model.model.embed_tokens.weight.numel()
    columns = "Sequences", "ms", "Over one read", "Peak over held", "The same, stacked", *CONFIGS
    print(f"| {' | '.join(columns)} |\n|{'--:|' * len(columns)}")
    for count in (1, 8, 64):
        lengths = random.Random(0).choices(range(64, 2049), k=count)
        cache = sum(lengths) * TOKEN_BYTES
        floor = (read + cache) / CHIPS[CHIP].bytes_a_second
        ours, stacked, *quantized = (project(lengths, x) for x in ("engine", "stacked", *CONFIGS))
        print(
            f"| {count} | {ours.seconds * 1e3:.1f} | {ours.seconds / floor:.2f} "
            f"| {ours.peak_bytes / (held + cache):.3f} "
            f"| {stacked.seconds / floor:.2f}, {stacked.peak_bytes / (held + cache):.3f} "
            f"| {' | '.join(f'{each.seconds / ours.seconds:.2f}' for each in quantized)} |",
            flush=True,
        )
