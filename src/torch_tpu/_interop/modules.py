"""StableHLO modules from elsewhere, as an op that joins the program around it."""

import hashlib
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torch_tpu import _C

Signature = Sequence[tuple[torch.dtype, Sequence[int]]]
_STRING = r'"(?:[^"\\]|\\.)*"'
_NAME = rf"{_STRING}|[\w$.]+"


@dataclass(frozen=True)
class Module:
    key: str
    run: _C.Module
    results: Signature


_known: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
#: A traced graph holds only the key, and may outlive the module's owner.
_in_graphs: dict[str, Module] = {}


def renamed_functions(text: str, prefix: str) -> str:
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
) -> Module:
    """`call` runs its function `main`. It is freed with its last owner, unless it was traced."""
    key = "m" + hashlib.sha256(f"{name}\n{text}\n{with_mosaic}".encode()).hexdigest()[:24]
    if (module := _known.get(key)) is None:
        texts = [each and renamed_functions(each, key) for each in (text, with_mosaic)]
        run = _C.Module(name, f"{key}_main", texts[0], texts[1], mosaic_error, operands, results)
        module = _known[key] = Module(key, run, results)
    return module


def _call(key: str, inputs: list[torch.Tensor], index: int) -> list[torch.Tensor]:
    return _known[key].run(index, inputs)


def _fake(key: str, _inputs: list[torch.Tensor], index: int) -> list[torch.Tensor]:
    module = _in_graphs[key] = _known[key]
    device = torch.device("tpu", index)
    return [torch.empty(size, dtype=dtype, device=device) for dtype, size in module.results]


_library = torch.library.Library("torch_tpu", "FRAGMENT")
# torch.jit.trace cannot record an argument of type Device.
_library.define("call_module(str key, Tensor[] inputs, int index) -> Tensor[]")
_library.impl("call_module", _call, "CompositeExplicitAutograd")
torch.library.register_fake("torch_tpu::call_module", _fake, lib=_library)


def call(
    module: Module, inputs: Sequence[torch.Tensor], device: torch.device
) -> list[torch.Tensor]:
    # The other tracers go through `_fake`.
    if not torch.compiler.is_compiling() and (torch.jit.is_tracing() or get_proxy_mode()):
        _in_graphs[module.key] = module
    with torch.no_grad():
        return torch.ops.torch_tpu.call_module(module.key, list(inputs), device.index)
