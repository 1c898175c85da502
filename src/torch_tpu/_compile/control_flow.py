"""`torch.cond` and `torch.while_loop`, as StableHLO's `if` and `while`, inside a capture."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._higher_order_ops.cond import cond_op, cond_op_dense
from torch._higher_order_ops.while_loop import while_loop_dense, while_loop_op
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from torch_tpu import _C
from torch_tpu._compile import interpreter
from torch_tpu._interop.replays import with_tensors

Tensors = list[torch.Tensor]


def serves(node: Node) -> bool:
    """Whether it is control flow with only tensors for results, and no op that must be called."""
    if node.target not in (cond_op, while_loop_op):
        return False
    owner = node.graph.owning_module
    bodies = [getattr(owner, str(x.target)) for x in node.all_input_nodes if x.op == "get_attr"]
    namespaces = {
        getattr(inner.target, "namespace", "aten")
        for body in bodies
        if isinstance(body, GraphModule)
        for each in body.modules()
        if isinstance(each, GraphModule)
        for inner in each.graph.nodes
    }
    return namespaces <= {"aten", "prims", "torch_tpu", "higher_order"} and all(
        x is None or (isinstance(x, torch.Tensor) and x.device.type == "tpu")
        for x in tree_leaves(node.meta["val"])
    )


def _tensors(values: Sequence[Any]) -> Tensors:
    return [x for x in values if isinstance(x, torch.Tensor)]


def _capture(
    body: Any, operands: Sequence[Any], likes: Callable[[Tensors], Tensors]
) -> tuple[_C.CapturedGraph, list[Any]]:
    """Its tensors come back as new ones, each laid out as one of `likes(tensors)` is."""
    inputs = _tensors(operands)
    device = next((x.device.index for x in inputs if x.is_tpu), _C.current_device())  # type: ignore[attr-defined]
    with _C.Capture(device, "a body", inputs, False) as capture:
        given = with_tensors(operands, capture.placeholders())
        is_graph = isinstance(body, GraphModule)
        results = tree_leaves(
            interpreter.run(body, given, "compiled") if is_graph else body(*given)
        )
        tensors = _tensors(results)
        pairs = zip(likes(tensors), tensors, strict=True)
        return capture.finish([torch.empty_like(like).copy_(x) for like, x in pairs]), results


@cond_op.py_impl(torch._C.DispatchKey.PrivateUse1)
def _cond(flag: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    if not (_C.capturing() and isinstance(flag, torch.Tensor)):
        return cond_op_dense(flag, if_true, if_false, operands)
    first, results = _capture(if_true, operands, lambda tensors: tensors)
    second, _ = _capture(if_false, operands, lambda _: _tensors(results))
    chosen = _C.CapturedGraph.branch(flag.reshape(()).bool(), first, second, _tensors(operands))
    return tuple(with_tensors(results, chosen))


@while_loop_op.py_impl(torch._C.DispatchKey.PrivateUse1)
def _while_loop(
    condition: Any, body: Any, carried: Sequence[Any], others: Sequence[Any], **options: Any
) -> Any:
    if not _C.capturing() or len(_tensors(carried)) < len(carried):
        return while_loop_dense(condition, body, carried, others, **options)
    state = [x.clone() for x in carried]  # dense, whatever they were
    operands = [*state, *others]
    test, _ = _capture(condition, operands, lambda tensors: tensors)
    step, _ = _capture(body, operands, lambda _: state)
    return tuple(_C.CapturedGraph.loop(test, step, _tensors(operands)))
