"""StableHLO modules from elsewhere, as an op that joins the program around it."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch_tpu import _C

Signature = Sequence[tuple[torch.dtype, Sequence[int]]]
_STRING = r'"(?:[^"\\]|\\.)*"'
_NAME = rf"{_STRING}|[\w$.]+"


@dataclass(frozen=True)
class _Known:
    module: _C.Module
    results: Signature


_known: dict[str, _Known] = {}


def _functions(text: str, prefix: str) -> str:
    """What the module holds, under names that no other module has."""
    body = text[text.index("func.func") : text.rindex("}")]
    names = {name.strip('"') for name in re.findall(rf"func\.func (?:\w+ )?@({_NAME})", body)}

    def rename(found: re.Match[str]) -> str:
        if (name := (found["name"] or "").strip('"')) in names:
            return f'@"{prefix}_{name}"'
        return "" if found[0].startswith(" loc(") else found[0]

    body = re.sub(rf"{_STRING}|@(?P<name>{_NAME})| loc\(#loc\d*\)", rename, body)
    return body.replace("func.func public ", "func.func private ")


def register(
    name: str,
    text: str,
    operands: Signature,
    results: Signature,
    with_mosaic: str = "",
    mosaic_error: str = "",
) -> str:
    """The key by which `call` runs the module's function `main`."""
    key = "m" + hashlib.sha256(f"{name}\n{text}\n{with_mosaic}".encode()).hexdigest()[:24]
    if key not in _known:
        texts = [each and _functions(each, key) for each in (text, with_mosaic)]
        module = _C.Module(name, f"{key}_main", texts[0], texts[1], mosaic_error, operands, results)
        _known[key] = _Known(module, results)
    return key


def _call(key: str, inputs: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    return _known[key].module(device.index, inputs)


def _fake(key: str, _inputs: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    return [torch.empty(size, dtype=dtype, device=device) for dtype, size in _known[key].results]


_library = torch.library.Library("torch_tpu", "FRAGMENT")
_library.define("call_module(str key, Tensor[] inputs, Device device) -> Tensor[]")
_library.impl("call_module", _call, "CompositeExplicitAutograd")
torch.library.register_fake("torch_tpu::call_module", _fake, lib=_library)


def call(key: str, inputs: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    with torch.no_grad():
        return torch.ops.torch_tpu.call_module(key, list(inputs), device)
