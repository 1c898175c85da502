"""Llama 3.3 70B on 8 chips, for an endless queue of requests with 1,000 tokens in and out."""

import statistics
import time
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.generation.continuous_batching.distributed import DistributedHelper

from benchmarks import real_models
from benchmarks.serving import dry_engine
from benchmarks.serving.dry_engine import CHIP, PAGE
from torch_tpu import tpu
from torch_tpu_autoload.chips import CHIPS

RANKS, TOKENS = 8, 1000
#: As many as the memory holds at their average length, and the pages for them.
REQUESTS, BLOCKS = 192, 1300
VLLM = 3544


def sharded_model() -> Any:
    with torch.device("meta"):
        model = real_models.llama(80, 8192, 128_256, 8).bfloat16()
    asked = transformers.distributed.DistributedConfig(tp_plan="auto", tp_size=RANKS)
    config, _, meshes = model.prepare_distribute_model(asked)
    return model.maybe_distribute_model(model, config, meshes).to_empty(device="tpu")


def host_seconds(manager: Any, end_step: dry_engine.EndStep) -> float:
    """Of the engine's whole loop, once every request decodes."""
    manager.add_requests([[i] * 8 for i in range(REQUESTS)])
    seconds = []
    for step in range(20):
        start = time.thread_time()
        manager._generation_loop_body(manager.batch_processor, bootstrapping=step == 0)
        seconds.append(time.thread_time() - start)
        end_step()
    assert len(manager.batch_processor.scheduler.active_requests) == REQUESTS
    return statistics.median(seconds[5:])


def main() -> None:
    decoding = [(1, TOKENS + TOKENS * i // REQUESTS) for i in range(REQUESTS)]
    assert sum(-(-keys // PAGE) for _, keys in decoding) <= BLOCKS
    kinds = [decoding, [*decoding[1:], (TOKENS, TOKENS)]]
    tpu.distributed.init_stand_in(RANKS)
    # The ranks' schedulers would meet over Gloo, which a lone process cannot stand in for.
    alone = mock.patch.object(torch.distributed, "new_group", return_value=None)
    silent = mock.patch.multiple(
        DistributedHelper,
        tp_all_reduce_state=lambda _, payload_size, **__: (payload_size, 0, 0),
        tp_broadcast_object_from_rank_0=lambda _, payload: payload,
    )
    with dry_engine.dry_run() as end_step, silent:
        model = sharded_model()
        with alone:
            manager = dry_engine.manager_of(model, REQUESTS, BLOCKS)
        steps = [dry_engine.record_batch(manager, sum(n for n, _ in x), end_step) for x in kinds]
        host = host_seconds(manager, end_step)
    torch.distributed.destroy_process_group()
    plain, mixed = map(dry_engine.price, steps, kinds)
    assert mixed.peak_bytes < CHIPS[CHIP].memory_gib << 30

    def rate(combine: Any) -> float:
        """In the steps that one request decodes for, each of the others is replaced once."""
        seconds = (TOKENS - REQUESTS) * combine((plain.seconds, host))
        return REQUESTS * TOKENS / (seconds + REQUESTS * combine((mixed.seconds, host)))

    print("| Step | With a prompt | Launches | Host | Peak | Tokens/s | Without overlap | vLLM |")
    print("|--:|--:|--:|--:|--:|--:|--:|--:|")
    print(
        f"| {plain.seconds * 1e3:.1f} ms | {mixed.seconds * 1e3:.1f} ms | {len(plain.programs)} "
        f"| {host * 1e3:.1f} ms | {mixed.peak_bytes / 2**30:.1f} GiB "
        f"| {rate(max):,.0f} | {rate(sum):,.0f} | {VLLM:,} |"
    )
