"""For Lightning, whose own `accelerator="tpu"` means PyTorch/XLA."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _init_dist_connection
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import (
    DDPStrategy,
    ModelParallelStrategy,
    ParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)
from lightning.pytorch.trainer.states import TrainerFn

from torch_tpu import _patches, tpu
from torch_tpu.tpu._devices import Device, index_of

_RNG_STATE = "tpu_rng_state"
_OTHER_RNG_STATES = "tpu_rng_states_of_other_ranks"

_patches.apply(_patches.LIGHTNING)


class TPUAccelerator(Accelerator):
    def setup_device(self, device: torch.device) -> None:
        tpu.set_device(device)

    def teardown(self) -> None:
        tpu.synchronize()

    def get_device_stats(self, device: Device) -> dict[str, Any]:
        return tpu.memory_stats(device)

    @staticmethod
    def parse_devices(devices: Any) -> int:
        if devices not in (1, "1"):
            raise ValueError(
                f"TPUStrategy drives the one device that it is given, but devices is {devices!r}. "
                "TPUDDPStrategy and TPUModelParallelStrategy drive several."
            )
        return 1

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("tpu", index) for index in range(devices)]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return tpu.is_available()

    @staticmethod
    def name() -> str:
        return "torch_tpu"


class _JobAccelerator(TPUAccelerator):
    """A process for each of this host's devices, or for so many of them."""

    @staticmethod
    def parse_devices(devices: Any) -> int:
        if str(devices).strip() == "-1":
            return tpu.device_count()
        if not str(devices).strip().isdecimal():
            raise ValueError(
                f"devices must be the number of ranks on each host, but is {devices!r}. "
                "TPU_VISIBLE_CHIPS chooses their chips."
            )
        return int(devices)

    @staticmethod
    def auto_device_count() -> int:
        return tpu.device_count()


class _OnTPU(Strategy):
    """Autocasts on the device, and keeps each rank's random state in each checkpoint."""

    @property
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        # Lightning takes any accelerator that it does not know for CUDA.
        if type(plugin) is MixedPrecision and plugin.device != "tpu":
            precision: Any = plugin.precision
            plugin = MixedPrecision(precision, "tpu")
        self._precision_plugin = plugin

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        own = tpu.get_rng_state(self.root_device)
        states = [own]
        if isinstance(self, ParallelStrategy):
            states *= self.world_size
            dist.all_gather_object(states, own)
        added = {_RNG_STATE: states[0], _OTHER_RNG_STATES: states[1:]}
        super().save_checkpoint(checkpoint | added, *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        module = self.lightning_module
        if _RNG_STATE in checkpoint and module and module.trainer.state.fn == TrainerFn.FITTING:
            states = [checkpoint[_RNG_STATE], *checkpoint.get(_OTHER_RNG_STATES, [])]
            if module.global_rank < len(states):
                tpu.set_rng_state(states[module.global_rank], self.root_device)


class TPUStrategy(_OnTPU, SingleDeviceStrategy):
    """Trains on one device."""

    strategy_name = "torch_tpu"

    def __init__(self, device: Device = None, **options: Any) -> None:
        super().__init__(torch.device("tpu", index_of(device)), TPUAccelerator(), **options)


def _join_the_job(strategy: DDPStrategy | ModelParallelStrategy) -> None:
    """Before Lightning chooses the device: without torchrun, the group says which there are."""
    assert strategy.cluster_environment is not None
    strategy.set_world_ranks()
    backend = strategy.process_group_backend or "tpu_dist"
    _init_dist_connection(strategy.cluster_environment, backend, timeout=strategy._timeout)


class TPUDDPStrategy(_OnTPU, DDPStrategy):
    """Trains a replica on each rank. It takes the options of `DDPStrategy`."""

    strategy_name = "torch_tpu_ddp"

    def __init__(self, **options: Any) -> None:
        super().__init__(_JobAccelerator(), **options)

    def setup_environment(self) -> None:
        _join_the_job(self)
        super().setup_environment()

    def determine_ddp_device_ids(self) -> None:
        """Given any, Lightning would ask for a CUDA stream."""

    def _register_ddp_hooks(self) -> None:
        """Lightning drops them on any device but CUDA."""
        model: Any = self.model
        _register_ddp_comm_hook(
            model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper
        )


class TPUModelParallelStrategy(_OnTPU, ModelParallelStrategy):
    """For a module whose `configure_model` applies FSDP2 or tensor parallelism.

    It takes the options of `ModelParallelStrategy`.
    """

    strategy_name = "torch_tpu_model_parallel"

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.accelerator = _JobAccelerator()

    def setup_environment(self) -> None:
        _join_the_job(self)
        super().setup_environment()
