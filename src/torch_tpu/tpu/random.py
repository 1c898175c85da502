"""The devices' default generators. They live on the host, so none of this waits or starts PJRT."""

import functools
from collections.abc import Iterable

import torch

from torch_tpu import _C
from torch_tpu._runtime import startup
from torch_tpu.tpu._devices import Device, device_count, index_of


def _generator(device: Device = None) -> torch.Generator:
    return _C.default_generator(index_of(device))


def default_generators() -> tuple[torch.Generator, ...]:
    return tuple(_C.default_generator(index) for index in range(device_count()))


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in (seeded := default_generators()):
        generator.manual_seed(int(seed))
    if not _C.started():
        startup.on_start["seed"] = functools.partial(_seed_others, len(seeded), int(seed))


def _seed_others(seeded: int, seed: int) -> None:
    """A plugin, or a job, may turn out to have more devices than were known."""
    for generator in default_generators()[seeded:]:
        generator.manual_seed(seed)


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: Device = "tpu") -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = "tpu") -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in default_generators()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
