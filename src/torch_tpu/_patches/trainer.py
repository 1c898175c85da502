"""Keeps each rank's random state in Trainer's checkpoints."""

from pathlib import Path
from typing import Any

import torch

from torch_tpu import tpu
from torch_tpu._patches.registry import Function


def _file(trainer: Any, checkpoint: str) -> Path:
    return Path(checkpoint, f"tpu_rng_state_{trainer.args.process_index}.pth")


def restore_from_callback(saved: dict[str, Any]) -> None:
    rng_state = bytes.fromhex(saved["attributes"]["rng_state"])
    tpu.set_rng_state(torch.tensor(list(rng_state), dtype=torch.uint8, device="cpu"))


def save_ours_too(save_rng_state: Function) -> Function:
    def save(self: Any, output_dir: str) -> None:
        save_rng_state(self, output_dir)
        if self.args.device.type == "tpu":
            torch.save(tpu.get_rng_state(), _file(self, output_dir))

    return save


def load_ours_too(load_rng_state: Function) -> Function:
    def load(self: Any, checkpoint: str | None) -> None:
        load_rng_state(self, checkpoint)
        if checkpoint is None or self.args.device.type != "tpu":
            return
        if _file(self, checkpoint).exists():
            tpu.set_rng_state(torch.load(_file(self, checkpoint), weights_only=True))
        elif saved := self.state.stateful_callbacks.get("RandomStateCallback"):
            restore_from_callback(saved)

    return load
