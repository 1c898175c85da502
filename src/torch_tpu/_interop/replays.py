"""A function of tensors as one captured graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torch_tpu import _C


def with_tensors(arguments: Iterable[Any], tensors: Iterable[torch.Tensor]) -> list[Any]:
    others = iter(tensors)
    return [next(others) if isinstance(x, torch.Tensor) else x for x in arguments]


class Replayed:
    """Ops on one device. They are recorded once for each signature, and then replayed as one."""

    def __init__(
        self,
        name: str,
        function: Callable[[Sequence[Any]], Sequence[Any]],
        device: int,
        taped: bool,
        whole_storages: bool = False,
    ) -> None:
        self._name, self._function, self._device = name, function, device
        self._whole_storages = whole_storages
        self._replays = _C.Replays(device, whole_storages, taped)
        self._needs_values = False

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if not self._needs_values:
            results = self._replays.run(arguments)
            if results is not None:
                return results
            self._capture(arguments)
            return self(*arguments)
        return self._op_by_op(arguments)

    def _op_by_op(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return self._function(arguments)

    def _capture(self, arguments: Sequence[Any]) -> None:
        inputs = self._replays.inputs(arguments)
        capture = _C.Capture(self._device, self._name, inputs, self._whole_storages)
        try:
            with capture, torch.no_grad():
                results = self._function(with_tensors(arguments, capture.placeholders()))
                captured = capture.finish([x for x in results if isinstance(x, torch.Tensor)])
        except RuntimeError:
            if not capture.needed_values:
                raise
            self._needs_values = True
        else:
            self._replays.add(arguments, captured, results)
