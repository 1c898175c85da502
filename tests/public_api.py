"""Lists what programs may rely on. As a script, it prints that of the installed release."""

import argparse
import enum
import importlib
import inspect
import json
import os
import runpy
from unittest import mock

import torch

import torch_tpu

MODULES = [
    "torch_tpu",
    "torch_tpu_exported",
    *(
        f"torch_tpu.integrations.{name}"
        for name in ("accelerate", "lightning", "safetensors", "transformers")
    ),
    "torch.tpu",
    *(f"torch.tpu.{name}" for name in ("amp", "distributed", "memory", "pallas", "random")),
]
_PROPERTIES = {"torch.tpu": ["default_generators", "eager_mode"]}


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("torch_tpu")


def _names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and not inspect.ismodule(value)
        and getattr(value, "__module__", None) in (module.__name__, "functools")
    ]


def _parameters(value):
    """Such as ["x", "dim=0", "*args", "*name=None", "**options"]: a star is also keyword-only."""
    if not callable(value) or isinstance(value, enum.EnumType) or not _is_ours(value):
        return []
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # an exception that inherits its constructor
        return []
    stars = {"VAR_POSITIONAL": "*", "KEYWORD_ONLY": "*", "VAR_KEYWORD": "**"}
    return [
        stars.get(each.kind.name, "")
        + each.name
        + ("" if each.default is each.empty else f"={each.default!r}")
        for each in parameters
    ]


def _members(kind):
    own = (base for base in kind.__mro__ if _is_ours(base))
    names = {name for base in own for name in [*vars(base), *inspect.get_annotations(base)]}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def _python_names():
    for path in MODULES:
        module = importlib.import_module(path)
        for name in _names(module) + _PROPERTIES.get(path, []):
            value = getattr(module, name)
            yield f"{path}.{name}", _parameters(value)
            for member in _members(value) if inspect.isclass(value) else []:
                yield f"{path}.{name}.{member}", _parameters(getattr(value, member, None))


def _flags(parser, command):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(inner, f"{command} {name}")
        else:
            for word in action.option_strings or action.choices or [action.dest]:
                yield f"{command} {word}"


def _command_line():
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        try:
            runpy.run_module("torch_tpu", run_name="__main__")
        except SystemExit:
            return list(_flags(parse.call_args.args[0], "python -m torch_tpu"))


def _settings():
    """The variables that counting the devices reads, which is all of them."""
    with mock.patch.object(os.environ, "get", wraps=os.environ.get) as get:
        torch_tpu.tpu.device_count()
    names = {call.args[0] for call in get.call_args_list}
    return sorted(name for name in names if name.startswith("TORCH_TPU_"))


def listing():
    """Each name, with its parameters. The device must not have started."""
    stats = [f"torch.tpu.stats()[{key!r}]" for key in torch.tpu.stats()]
    return dict(_python_names()) | {name: [] for name in _settings() + _command_line() + stats}


def accepts(now, before):
    """Whether every call that suited the parameters `before` means the same with those `now`."""
    positional = [each for each in before if not each.startswith("*")]
    added = set(now) - set(before)
    return (
        now[: len(positional)] == positional
        and set(before) <= set(now)
        and all("=" in each or each in ("*args", "**kwargs") for each in added)
    )


if __name__ == "__main__":
    lines = (f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in listing().items())
    print("{\n" + ",\n".join(lines) + "\n}")
