"""How an exported program's arguments and results are nested."""

from collections.abc import Iterator
from typing import Any

#: JSON for nested values: "tensor", or one of {"tuple": [...]}, {"list": [...]}, {"dict": {...}}
#: and {"constant": ...}.
Tree = Any


def flatten(tree: Tree, value: Any) -> Iterator[Any]:
    """The tensors of `value`, which must be nested as `tree` says."""
    if tree == "tensor":
        yield value
        return
    ((kind, inner),) = tree.items()
    if kind == "constant":
        if not (value is None or isinstance(value, bool | int | float | str)) or value != inner:
            raise ValueError(f"The program was exported for the value {inner!r}, not {value!r}")
    elif kind == "dict":
        if not hasattr(value, "keys") or set(value.keys()) != set(inner):
            raise TypeError(f"The program was exported for a dict with the keys {list(inner)}")
        for key, each in inner.items():
            yield from flatten(each, value[key])
    elif not isinstance(value, tuple | list) or len(value) != len(inner):
        raise TypeError(f"The program was exported for a sequence of {len(inner)} value(s)")
    else:
        for each, item in zip(inner, value, strict=True):
            yield from flatten(each, item)


def unflatten(tree: Tree, tensors: Iterator[Any]) -> Any:
    if tree == "tensor":
        return next(tensors)
    ((kind, inner),) = tree.items()
    if kind == "constant":
        return inner
    if kind == "dict":
        return {key: unflatten(each, tensors) for key, each in inner.items()}
    items = [unflatten(each, tensors) for each in inner]
    return tuple(items) if kind == "tuple" else items
