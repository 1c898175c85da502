"""For Lightning, whose own `accelerator="tpu"` means PyTorch/XLA."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn

from torch_tpu import _patches, tpu
from torch_tpu.tpu._devices import Device, index_of

_RNG_STATE = "tpu_rng_state"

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
                f"TPUStrategy drives the one device that it is given, but devices is {devices!r}"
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


class TPUStrategy(SingleDeviceStrategy):
    """Trains on one device, and keeps its random state in each checkpoint."""

    strategy_name = "torch_tpu"

    def __init__(self, device: Device = None, **options: Any) -> None:
        super().__init__(torch.device("tpu", index_of(device)), TPUAccelerator(), **options)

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
        rng_state = tpu.get_rng_state(self.root_device)
        super().save_checkpoint(checkpoint | {_RNG_STATE: rng_state}, *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        module = self.lightning_module
        if _RNG_STATE in checkpoint and module and module.trainer.state.fn == TrainerFn.FITTING:
            tpu.set_rng_state(checkpoint[_RNG_STATE], self.root_device)
