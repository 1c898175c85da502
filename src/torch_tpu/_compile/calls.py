"""What a compiled graph calls."""

import functools
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule, Node

from torch_tpu import _C
from torch_tpu._compile import interpreter
from torch_tpu._interop.replays import Replayed


class Partition(Replayed):
    def __init__(self, module: GraphModule, device: int, taped: bool) -> None:
        self.__name__, self._module = "partition", module
        run = functools.partial(interpreter.run, module, purpose="compiled")
        whole_storages = interpreter.reaches_into_storages(module)
        super().__init__("torch.compile", run, device, taped, whole_storages)

    def _op_by_op(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return self._module.forward(*arguments)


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
