"""Sets a manager of continuous batching up for paged attention on the device."""

import copy
from typing import Any

import torch
from transformers.generation.continuous_batching import cache as paged_cache

from torch_tpu import _C, tpu
from torch_tpu._serving import attention
from torch_tpu._serving.batches import Batches, Runner
from torch_tpu._serving.replay import Forward

#: Each shape of batch is a program, and a step of this many tokens already fills the matrix units.
_BATCH_TOKENS, _REQUESTS, _FEWEST_REQUESTS = 2048, 256, 16
#: For a model that names no limit.
_CONTEXT = 32768
#: The share of the free memory for the cache, where the device's memory is the host's.
_SHARE_OF_THE_HOST = 0.25


@torch.no_grad()
def cached_shapes(model: Any) -> dict[int, list[Any]]:
    """From a forward pass that is recorded, and whose results are dropped."""
    step = attention.Step(model.device)
    zeros = torch.zeros((1, 2), dtype=torch.int32).to(model.device)
    model(input_ids=zeros, position_ids=zeros, **step.arguments())
    return step.cached


def obstacle(model: Any, settings: Any) -> str | None:
    """Why the model, which has our attention, cannot use it in the engine."""
    config = model.config.get_text_config()
    devices = {each.device for each in model.parameters()}
    if len(devices) > 1 or model.device.type != "tpu":
        return "it is not on one tpu device"
    if settings.cpu_offload_space != 0:
        return "cpu_offload_space is set"
    if not set(getattr(config, "layer_types", None) or ()) <= set(
        paged_cache.ATTN_TYPE_TO_ALLOCATOR
    ):
        return "it has layers that are neither full nor sliding attention"
    if getattr(config, "kv_lora_rank", None) is not None:
        return "it caches latents"
    try:
        layers = len(cached_shapes(model))
    except (attention.UnsupportedAttentionError, AttributeError) as error:
        return str(error)
    return None if layers == config.num_hidden_layers else "not each layer attends once"


def _longest_request(config: Any, hints: Any) -> int:
    context = getattr(config, "max_position_embeddings", None)
    hinted = hints.max_prompt_length + hints.max_generated_length if hints else 0
    if context is not None and getattr(config, "rope_parameters", None) is None:
        return int(context)  # it has learned no later position
    return int(max(context or _CONTEXT, hinted))


def configure(manager: Any, asked: Any, hints: Any) -> None:
    """Changes the defaults that the manager has resolved, and keeps what the user `asked` for."""
    settings = manager.continuous_batching_config
    longest = _longest_request(manager.model.config.get_text_config(), hints)
    settings.max_batch_tokens = asked.max_batch_tokens or _BATCH_TOKENS
    settings.max_blocks_per_request = -(-longest // settings.page_size)
    # So that calls with about as many requests share their programs.
    rounded = max(1 << (settings.max_requests_per_batch - 1).bit_length(), _FEWEST_REQUESTS)
    fitting = max(_C.MOST_PAGE_TABLE_ENTRIES // settings.max_blocks_per_request, 1)
    requests = asked.max_requests_per_batch or min(rounded, _REQUESTS, fitting)
    settings.max_requests_per_batch = min(requests, settings.max_batch_tokens)
    if asked.max_memory_percent is None and _C.is_for_the_cpu():
        settings.max_memory_percent = _SHARE_OF_THE_HOST
    settings.varlen_compile_config = settings.decode_compile_config = None
    settings.use_async_batching = False  # until `build` has replaced its part
    manager._tpu_longest_request = longest
    manager._tpu_replays = asked.use_cuda_graph not in (False, (False, False))
    # A server's first requests should not wait, but one call needs only some of the shapes.
    manager._tpu_warms_up = not (hints and hints.num_requests)


def _stored_shapes(shapes: dict[int, list[Any]]) -> dict[int, list[Any]]:
    def padded(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
        heads, width = attention.kernel_shape(shape[1], shape[3], dtype)
        return torch.Size((shape[0], heads, shape[2], width)), dtype, device

    if not _C.runs_mosaic():
        return shapes
    return {layer: [padded(*each) for each in both] for layer, both in shapes.items()}


def count_sectors(manager: Any, shapes: dict[int, list[Any]]) -> int:
    """As many as fit beside the largest batch's activations, up to what its requests can fill."""
    settings, model = manager.continuous_batching_config, manager.model
    config, stored = model.config.get_text_config(), _stored_shapes(shapes)
    smallest = copy.copy(settings)
    smallest.num_sectors = 1
    probe = paged_cache.PagedAttentionCache(config, smallest, model.device, stored, model.dtype)
    each_bytes, each_tokens = probe.bytes_per_sector, probe.tokens_per_sector
    del probe
    tpu.synchronize(model.device)
    # In float32: a layer's widest arrays, and the copies of the logits that sampling makes.
    activations = 4 * 16 * config.hidden_size * settings.max_batch_tokens
    activations += 4 * 8 * config.vocab_size * settings.max_requests_per_batch
    free = tpu.mem_get_info(model.device)[0] * settings.max_memory_percent
    fitting = int(free - activations) // each_bytes - 2  # two belong to no request
    if fitting < 1:
        raise MemoryError(
            f"The cache has no room: {free / 2**20:,.0f} MiB are free for it and for a batch, "
            f"which needs about {activations / 2**20:,.0f}. Lower max_batch_tokens or "
            "max_requests_per_batch, or raise max_memory_percent."
        )
    # Rounded down, since its size is part of each program in the disk cache.
    fitting -= fitting % (1 << max(fitting.bit_length() - 6, 0))
    tokens = settings.max_requests_per_batch * settings.max_blocks_per_request * settings.page_size
    return int(min(fitting, -(-tokens // each_tokens)))


def _windows(config: Any) -> dict[int, int]:
    window = getattr(config, "sliding_window", None)
    kind = "full_attention" if window is None else "sliding_attention"
    kinds = getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers
    return {i: config.sliding_window for i, each in enumerate(kinds) if each != "full_attention"}


def build(manager: Any, original: Any, shapes: dict[int, list[Any]], settings: Any) -> Any:
    """The engine's own processor, cache and scheduler, with our batches and runner."""
    processor = original(manager, _stored_shapes(shapes), settings)
    cache = processor.cache
    (allocator,) = cache.cache_allocators.values()
    longest = manager._tpu_longest_request
    cache.max_single_request_tokens = min(cache.max_single_request_tokens, longest)
    row = 2 * allocator.num_key_value_heads, allocator.head_dim
    # The first write gives the engine's bytes the shape and dtype that they keep on the device.
    rows = cache.cache_tensor.view(attention.stored_dtype(cache.dtype)).view(-1, *row).zero_()
    allocator._copy_view = rows.view(-1, allocator.tokens_per_block, *row)
    layout = attention.Layout(settings.page_size, _windows(processor.config))
    forward = Forward(manager.model, layout, manager._tpu_replays)
    processor.inputs_and_outputs = Batches(processor, rows)
    processor.model_runner = Runner(processor, forward, manager._tpu_warms_up)
    processor.use_async_batching = True
    tpu.synchronize(rows.device)
    return processor
