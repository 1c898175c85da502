"""For the Trainer of Hugging Face's `transformers`."""

from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from torch_tpu import tpu


class RandomStateCallback(TrainerCallback, ExportableState):
    """Keeps the device's random state in each checkpoint, as Trainer does for CUDA.

    It is stored in hex in `trainer_state.json`, under this class's name.
    """

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"rng_state": bytes(tpu.get_rng_state().tolist()).hex()}}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # Trainer cannot save a callback that the checkpoint it resumed from did not have.
        stored: Any = state.stateful_callbacks
        saved = stored.setdefault(type(self).__name__, self.state())
        if state.global_step > 0:
            rng_state = bytes.fromhex(saved["attributes"]["rng_state"])
            tpu.set_rng_state(torch.tensor(list(rng_state), dtype=torch.uint8, device="cpu"))
