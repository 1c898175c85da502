"""`torch.tpu`, which mirrors `torch.cuda` wherever the idea carries over."""

import sys
import types

import torch

from torch_tpu import _C
from torch_tpu._runtime import startup
from torch_tpu.tpu import amp, distributed, memory, pallas, random
from torch_tpu.tpu._devices import (
    DeviceProperties,
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_device_name,
    get_device_properties,
    is_available,
    is_bf16_supported,
    pending_program,
    reset_stats,
    set_device,
    stats,
    synchronize,
    wait_for_compiles,
)
from torch_tpu.tpu._host_copies import HostCopy, copy_to_host_async
from torch_tpu.tpu._modes import EagerMode, Precision, precision, set_eager_mode
from torch_tpu.tpu._paged import paged_attention
from torch_tpu.tpu._sampling import truncate_logits
from torch_tpu.tpu._streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    is_current_stream_capturing,
    set_stream,
    stream,
)
from torch_tpu.tpu.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_peak_memory_stats,
)
from torch_tpu.tpu.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)

__all__ = [
    "DeviceProperties",
    "EagerMode",
    "Event",
    "HostCopy",
    "Precision",
    "Stream",
    "StreamContext",
    "amp",
    "can_device_access_peer",
    "copy_to_host_async",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "distributed",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "paged_attention",
    "pallas",
    "pending_program",
    "precision",
    "random",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "reset_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_eager_mode",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stats",
    "stream",
    "synchronize",
    "truncate_logits",
    "wait_for_compiles",
]

_lazy_init = startup.count_devices
is_initialized = _C.started
_is_in_bad_fork = _C.in_forked_child


def init() -> None:
    startup.start()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


class _Module(types.ModuleType):
    @property
    def eager_mode(self) -> EagerMode:
        """The process's mode, which may also be assigned."""
        return EagerMode(_C.eager_mode())

    @eager_mode.setter
    def eager_mode(self, mode: EagerMode) -> None:
        _C.set_eager_mode(EagerMode(mode).value)

    @property
    def default_generators(self) -> tuple[torch.Generator, ...]:
        return random.default_generators()

    @property
    def _initialized(self) -> bool:
        """Activation checkpointing saves the device's random state only if this is true."""
        return _C.started()


sys.modules[__name__].__class__ = _Module
