"""Wraps other libraries' functions. A library that has changed costs one feature, and no more."""

import functools
import pkgutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Function = Callable[..., Any]


@dataclass(frozen=True)
class Patch:
    #: What does not work without it.
    feature: str
    #: Why no extension point serves.
    reason: str
    #: For each "module:attribute", what makes its replacement from the original.
    wrappers: Mapping[str, Callable[[Function], Function]]
    #: The other private names that the replacements use, in the same form.
    needs: tuple[str, ...] = ()


applied: list[Patch] = []
#: A sentence for each patch that could not be applied.
failures: list[str] = []


def _owner_and_name(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def apply(patch: Patch) -> None:
    """Replaces all of its functions once, or else none, with a warning."""
    if patch in applied:
        return
    replaced = []
    try:
        for name in patch.needs:
            pkgutil.resolve_name(name)
        for target, wrap in patch.wrappers.items():
            owner, name = _owner_and_name(target)
            original = getattr(owner, name)
            setattr(owner, name, functools.wraps(original)(wrap(original)))
            replaced.append((owner, name, original))
    except (AttributeError, ImportError, TypeError) as error:
        for owner, name, original in reversed(replaced):
            setattr(owner, name, original)
        failures.append(f"{patch.feature} is turned off, since its patch does not fit: {error}")
        warnings.warn(f"torch_tpu: {failures[-1]}", stacklevel=1)
    else:
        applied.append(patch)
