"""Runs an FX graph an op at a time, for a capture to record."""

import contextlib
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from torch_tpu import _C


def reaches_into_storages(module: GraphModule) -> bool:
    return any(re.search("as_strided|storage", str(node.target)) for node in module.graph.nodes)


@contextlib.contextmanager
def blaming(node: Node, purpose: str) -> Iterator[None]:
    """Adds the op's name and the user's line to an error."""
    try:
        yield
    except RuntimeError as error:
        if not hasattr(error, "node"):
            advice = " Call it under torch.compiler.disable." if purpose == "compiled" else ""
            advice *= isinstance(error, NotImplementedError)
            error.args = (
                f"{node.target} cannot be {purpose} for the tpu device: {error}.{advice}\n"
                f"It is called from:\n{(node.stack_trace or '  an unknown line').rstrip()}",
            )
            vars(error)["node"] = node
        raise


def _is_recomputed(node: Node) -> bool:
    """Whether it is an op of a checkpointed region, which a backward graph has a copy of."""
    policy = getattr(node.meta.get("recompute"), "name", "")
    return policy.endswith("RECOMPUTE") and node.meta.get("partitioner_tag") != "is_backward"


def _call(node: Node, values: dict[Node, Any]) -> Any:
    function: Any = node.target
    _C.set_recomputing(_is_recomputed(node))
    result = function(*map_arg(node.args, values.get), **map_arg(node.kwargs, values.get))
    if result is None and isinstance(node.meta.get("val"), torch.Tensor):
        # Attention without dropout has no random key, and autograd must have one to save.
        return values[node.all_input_nodes[0]][0].new_empty((), dtype=torch.int32)
    return result


def run(module: GraphModule, arguments: Sequence[Any], purpose: str) -> Any:
    values: dict[Node, Any] = {}
    given = iter(arguments)
    for node in module.graph.nodes:
        if node.op == "placeholder":
            values[node] = next(given)
        elif node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node.op != "output":
            with blaming(node, purpose):
                values[node] = _call(node, values)
    return map_arg(module.graph.output_node().args[0], values.get)
