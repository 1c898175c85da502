"""For the Trainer of Hugging Face's `transformers`."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from torch_tpu import _patches, tpu
from torch_tpu._patches.trainer import restore_from_callback
from torch_tpu.integrations import accelerate, safetensors


def enable() -> None:
    """Has Trainer train as one job, and resume as it does on CUDA.

    Call it before `TrainingArguments`.
    """
    accelerate.enable()
    safetensors.enable()
    _patches.apply(_patches.TRAINER)


class RandomStateCallback(TrainerCallback, ExportableState):
    """Keeps the first rank's random state in each checkpoint. `enable` keeps every rank's.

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
            restore_from_callback(saved)
