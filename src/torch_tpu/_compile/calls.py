"""What a compiled graph calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_tpu import _C
from torch_tpu._compile import interpreter


class Partition:
    """Ops on one device. They are recorded once for each signature, and then replayed as one."""

    def __init__(self, module: GraphModule, device: int, taped: bool) -> None:
        self.__name__ = "partition"
        self._module, self._device = module, device
        self._whole_storages = interpreter.reaches_into_storages(module)
        self._replays = _C.Replays(device, self._whole_storages, taped)
        self._needs_values = False

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if not self._needs_values:
            results = self._replays.run(arguments)
            if results is not None:
                return results
            self._capture(arguments)
            return self(*arguments)
        return self._module.forward(*arguments)

    def _capture(self, arguments: Sequence[Any]) -> None:
        inputs = self._replays.inputs(arguments)
        capture = _C.Capture(self._device, "torch.compile", inputs, self._whole_storages)
        try:
            with capture, torch.no_grad():
                given = interpreter.with_tensors(arguments, capture.placeholders())
                results = interpreter.run(self._module, given, "compiled")
                captured = capture.finish([x for x in results if isinstance(x, torch.Tensor)])
        except RuntimeError:
            if not capture.needed_values:
                raise
            self._needs_values = True
        else:
            self._replays.add(arguments, captured, results)


class CheckedCall:
    """An op that no partition can hold, which must not run on the CPU either."""

    def __init__(self, node: Node) -> None:
        self.__name__ = "call"
        self._node, self._checked = node, False
        self._target: Any = node.target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._checked:
            return self._target(*args, **kwargs)
        before = _C.stats()["cpu_fallbacks"]
        with interpreter.blaming(self._node, "compiled"):
            result = self._target(*args, **kwargs)
            if _C.stats()["cpu_fallbacks"] != before:
                raise NotImplementedError("it has no lowering, and runs on the CPU")
        self._checked = True
        return result
