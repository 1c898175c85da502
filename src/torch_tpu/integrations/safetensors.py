"""For `safetensors`, which refuses the name "tpu" but takes an accelerator's index."""

from typing import Any

import safetensors
import safetensors.torch

from torch_tpu.tpu._devices import index_of

_original: Any = safetensors.safe_open


def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
    """`safetensors.safe_open`, for `tpu` devices too."""
    if str(device).partition(":")[0] == "tpu":
        device = index_of(device)
    return _original(filename, framework, device, **options)


def enable() -> None:
    """Has `safetensors.torch.load_file` and `load_model`, and so PEFT, use that function."""
    vars(safetensors.torch)["safe_open"] = safe_open
